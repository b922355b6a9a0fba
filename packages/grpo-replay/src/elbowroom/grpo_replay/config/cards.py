"""The GPUs that `elbowroom-grpo plan --gpu` knows, with their makers' figures."""

import re
from typing import NamedTuple

from ..errors import InputError
from .sizes import byte_count


class Card(NamedTuple):
    """A GPU's memory and peak rates.

    Attributes:
        gib: The memory that a process can use, rounded down.
        half_tflops: Dense half-precision products that sum in float32.
        single_tflops: float32 products.
        memory_rate: The bandwidth of its memory, in GB/s.
        link_rate: What a copy from pinned host memory reaches, in GB/s. It is about 80% of the PCIe generation's.
    """

    name: str
    gib: float
    half_tflops: float
    single_tflops: float
    memory_rate: float
    link_rate: float
    has_bf16: bool = True


CARDS = [
    Card("t4", 14.5, 65, 8.1, 320, 12, has_bf16=False),
    Card("v100-16gb", 15.7, 125, 15.7, 900, 12, has_bf16=False),
    Card("rtx3060", 11.6, 25, 12.7, 360, 25),
    Card("rtx3090", 23.5, 71, 35.6, 936, 25),
    Card("rtx4070", 11.6, 58, 29.1, 504, 25),
    Card("rtx4080", 15.5, 97, 48.7, 717, 25),
    Card("rtx4090", 23.5, 165, 82.6, 1008, 25),
    Card("rtx5080", 15.4, 112, 56.3, 960, 50),
    Card("rtx5090", 31.3, 209, 104.8, 1792, 50),
    Card("l4", 21.9, 121, 30.3, 300, 25),
    Card("a10", 21.9, 125, 31.2, 600, 25),
    Card("a6000", 47.4, 155, 38.7, 768, 25),
    Card("l40s", 44.3, 362, 91.6, 864, 25),
    Card("a100-40gb", 39.3, 312, 19.5, 1555, 25),
    Card("a100-80gb", 79.1, 312, 19.5, 2039, 25),
    Card("h100", 78, 989, 67, 3350, 50),
    Card("h200", 139, 989, 67, 4800, 50),
]
_FOR_A_SIZE = "rtx4090"


def find_card(text: str) -> Card:
    """Return the card of this name, or for a size such as "24GiB", one with that memory and an RTX 4090's rates."""
    by_name = {_plain(card.name): card for card in CARDS}
    if (name := _plain(text)) in by_name or f"rtx{name}" in by_name:
        return by_name.get(name) or by_name[f"rtx{name}"]
    if not re.fullmatch(r"[\d.]+\s*[gm]i?b", text.strip().lower()):
        names = ", ".join(card.name for card in CARDS)
        raise InputError(f"--gpu is a size such as 24GiB, or one of {names}. It cannot be {text!r}.")
    return by_name[_FOR_A_SIZE]._replace(
        name=f"{text} at an {_FOR_A_SIZE}'s rates", gib=byte_count("--gpu", text) / 2**30
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
