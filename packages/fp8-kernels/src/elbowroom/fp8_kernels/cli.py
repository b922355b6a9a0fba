"""The `elbowroom-fp8` command."""

import argparse
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from .checkpoint.conversion import convert_checkpoint
from .checkpoint.inspection import Entry, survey
from .checkpoint.weights import StoredWeights
from .layout import Block
from .quantized import MODEL_BLOCK

_PROGRAM = "elbowroom-fp8"
_VLLM_BLOCK = (128, 128)
_JOINED_BY_VLLM = (".q_proj.weight", ".k_proj.weight", ".gate_proj.weight")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
    except (OSError, TypeError, ValueError, SafetensorError) as error:
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{_PROGRAM}: interrupted", file=sys.stderr)
        return 130
    return 0


def _quantize(options: argparse.Namespace) -> None:
    block = options.block_size or MODEL_BLOCK
    stored = StoredWeights(options.source, revision=options.revision)
    quantized = convert_checkpoint(stored, options.destination, block, options.skip, options.trust_remote_code)
    size = sum(path.stat().st_size for path in options.destination.expanduser().glob("*.safetensors"))
    print(f"{options.destination} has {_megabytes(size)} of weights, with FP8 in blocks of {_by(block)}.")
    if note := _note_on_vllm(block, quantized):
        print(note)


def _note_on_vllm(block: Block, quantized: Mapping[str, Tensor]) -> str:
    """vLLM's block kernels take one size. It also joins some projections, and no block may lie across two."""
    joined = {name: len(each) for name, each in quantized.items() if name.endswith(_JOINED_BY_VLLM)}
    misfits = [f"{name} has {rows}" for name, rows in joined.items() if rows % _VLLM_BLOCK[0]]
    note = ""
    if block != _VLLM_BLOCK:
        note = (
            f"vLLM cannot serve blocks of {_by(block)}. For vLLM, quantize with --block-size {_by(_VLLM_BLOCK)}, "
            "which is a little less exact. "
        )
    if misfits:
        note += (
            f"vLLM refuses this model in blocks of {_by(_VLLM_BLOCK)}{' too' if note else ''}: the projections that it "
            f"joins need a multiple of {_VLLM_BLOCK[0]} rows, and {misfits[0]}. Serve the original there, with "
            "--quantization fp8."
        )
    return note.strip()


def _inspect(options: argparse.Namespace) -> None:
    stored = StoredWeights(options.source, revision=options.revision)
    if stored.layout and (options.block_size or options.skip):
        raise ValueError(f"{options.source} is FP8 already, so --block-size and --skip do not apply.")
    if options.original and not stored.layout:
        raise ValueError(f"{options.source} is not FP8, so --original does not apply.")
    original = StoredWeights(options.original) if options.original else None
    block = options.block_size or MODEL_BLOCK
    entries = list(survey(stored, original, block, options.skip, options.trust_remote_code))
    is_estimate = bool(stored.layout) and original is None
    if options.json:
        tensors = [entry._asdict() | {"dtype": _dtype_name(entry)} for entry in entries]
        layout = stored.layout and str(stored.layout)
        print(json.dumps({"layout": layout, "errors_are_estimates": is_estimate, "tensors": tensors}, indent=2))
        return

    _print_table([entry for entry in entries if len(entry.shape) > 1])
    fp8 = [entry for entry in entries if entry.block]
    print(f"\nLayout: {stored.layout or f'not quantized. Errors and FP8 sizes are for blocks of {_by(block)}'}.")
    sizes = _megabytes(sum(entry.stored_bytes for entry in entries)), _megabytes(sum(e.fp8_bytes for e in entries))
    print(f"Size: {sizes[0]}" + ("." if stored.layout else f", and {sizes[1]} once quantized."))
    print(f"FP8: {len(fp8)} of {len(entries)} tensors, in {_megabytes(sum(entry.fp8_bytes for entry in fp8))}.")
    if fp8:
        worst = max(fp8, key=lambda entry: (math.isnan(entry.error or 0), entry.error or 0))
        print(f"Largest error: {worst.error:.2%} of the weight's norm, in {worst.name}.")
    if is_estimate:
        print("Errors are estimates from the codes. Give --original to measure them.")


def _print_table(entries: Sequence[Entry]) -> None:
    rows = [("tensor", "shape", "dtype", "size", "block", "error")] + [
        (
            *(entry.name, _by(entry.shape), _dtype_name(entry), _megabytes(entry.stored_bytes)),
            *((_by(entry.block), f"{entry.error:.2%}") if entry.block else ("wide", "")),
        )
        for entry in entries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _dtype_name(entry: Entry) -> str:
    return str(entry.dtype).removeprefix("torch.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"


def _by(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))


def _block_size(text: str) -> Block:
    sides = re.fullmatch(r"([1-9]\d*)(?:\s*[xX,]\s*([1-9]\d*))?", text.strip())
    if sides is None:
        raise argparse.ArgumentTypeError(f"give rows and columns, such as 128x128 or 1x32, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="Make and examine checkpoints with FP8 weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    quantize = commands.add_parser("quantize", help="write an FP8 copy of a checkpoint")
    quantize.add_argument("source", metavar="SRC", help="a folder, or a name on the hub")
    quantize.add_argument("destination", metavar="DST", type=Path, help="a new or empty folder")
    inspect = commands.add_parser("inspect", help="show a checkpoint's layout, sizes, and FP8 error by layer")
    inspect.add_argument("source", metavar="PATH", help="a folder, or a name on the hub; FP8 or not")
    inspect.add_argument("--original", metavar="SRC", help="the checkpoint that it was made from, to measure errors")
    inspect.add_argument("--json", action="store_true", help="print JSON, with every tensor")
    for command, run in ((quantize, _quantize), (inspect, _inspect)):
        command.set_defaults(run=run)
        sizes = f"default: {_by(MODEL_BLOCK)}; vLLM needs {_by(_VLLM_BLOCK)}"
        command.add_argument("--block-size", type=_block_size, metavar="RxC", help=sizes)
        command.add_argument(
            "--skip", action="extend", nargs="+", default=[], metavar="NAME", help="modules to leave wide"
        )
        command.add_argument("--revision", help="a branch, tag or commit on the hub")
        command.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's own model code")
    return parser
