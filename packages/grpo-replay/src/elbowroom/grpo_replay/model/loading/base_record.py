"""base_quantization.json, in which a saved adapter records how its base model was quantized in training."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import InputError
from ..architecture import is_quantized
from ..private_api import optional_file
from .quantization import Quantization, quantization_dict, stored_quantization

BASE_RECORD = "base_quantization.json"


class TrainedOn(NamedTuple):
    """A base model's quantization, which is empty if it had none, and the dtype that it was loaded in."""

    quantization: Quantization
    dtype: torch.dtype = torch.float32


def write_base_record(folder: Path, model: Any) -> None:
    if is_quantized(model) and (quantization := stored_quantization(model.config)):
        record = {"dtype": str(model.dtype).removeprefix("torch."), "quantization_config": quantization}
        (folder / BASE_RECORD).write_text(json.dumps(record, indent=2, default=str) + "\n")


def read_base_record(adapter: str, hub_options: Mapping[str, Any]) -> TrainedOn:
    """Read how an adapter was trained. One that has no record may still have `fp8` among its run's options."""
    path = optional_file(adapter, BASE_RECORD, hub_options) or optional_file(adapter, "grpo_config.json", hub_options)
    try:
        record = {} if path is None else json.loads(path.read_bytes())
        if path is None or path.name != BASE_RECORD:
            return TrainedOn({"quant_method": "fp8", "weight_block_size": [1, 32]} if record.get("fp8") else {})
        if not isinstance(dtype := getattr(torch, record["dtype"]), torch.dtype):
            raise TypeError(f"{record['dtype']} is no dtype")
        return TrainedOn(quantization_dict(record["quantization_config"]), dtype)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
