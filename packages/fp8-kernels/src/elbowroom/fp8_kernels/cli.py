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
from .checkpoint.inspection import Entry, inspect_checkpoint
from .checkpoint.weights import StoredWeights
from .layout import Block
from .quantized import MODEL_BLOCK

_PROGRAM = "elbowroom-fp8"
_VLLM_BLOCK = (128, 128)
_FUSED_BY_VLLM = (".q_proj.weight", ".k_proj.weight", ".gate_proj.weight")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 0 on success, 2 after an error and 130 after Ctrl-C."""
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:  # This happens when the output is piped to `head`.
        sys.stdout = None
    except (OSError, TypeError, ValueError, SafetensorError) as error:
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"{_PROGRAM}: interrupted", file=sys.stderr)
        return 130
    return 0


def _quantize(options: argparse.Namespace) -> None:
    """Run `elbowroom-fp8 quantize`."""
    block = options.block_size or MODEL_BLOCK
    stored = StoredWeights(options.source, revision=options.revision)
    quantized = convert_checkpoint(stored, options.destination, block, options.skip, options.trust_remote_code)
    size = sum(path.stat().st_size for path in options.destination.expanduser().glob("*.safetensors"))
    print(f"{options.destination} has {_megabytes(size)} of weights, with FP8 in blocks of {_shape_text(block)}.")
    _print_vllm_notes(block, quantized)


def _print_vllm_notes(block: Block, quantized: Mapping[str, Tensor]) -> None:
    """Say why vLLM cannot serve the checkpoint, if it cannot.

    vLLM's block kernels accept one block size. It also fuses some projections, and a block must not span two of them.
    """
    if block != _VLLM_BLOCK:
        print(f"vLLM cannot serve blocks of {_shape_text(block)}.")
        print("For vLLM, quantize with --block-size 128x128, which is slightly less accurate.")
    for name, weight in quantized.items():
        if name.endswith(_FUSED_BY_VLLM) and len(weight) % _VLLM_BLOCK[0]:
            print(f"vLLM refuses this model in blocks of 128x128, because {name} has {len(weight)} rows.")
            print("It needs a multiple of 128 there. Serve the original model with --quantization fp8 instead.")
            return


def _inspect(options: argparse.Namespace) -> None:
    """Run `elbowroom-fp8 inspect`."""
    stored = StoredWeights(options.source, revision=options.revision)
    if stored.layout and (options.block_size or options.skip):
        raise ValueError(f"{options.source} is FP8 already, so --block-size and --skip do not apply.")
    if options.original and not stored.layout:
        raise ValueError(f"{options.source} is not FP8, so --original does not apply.")
    original = StoredWeights(options.original) if options.original else None
    block = options.block_size or MODEL_BLOCK
    entries = list(inspect_checkpoint(stored, original, block, options.skip, options.trust_remote_code))
    is_estimate = bool(stored.layout) and original is None
    if options.json:
        tensors = [entry._asdict() | {"dtype": _dtype_name(entry)} for entry in entries]
        layout = stored.layout and str(stored.layout)
        print(json.dumps({"layout": layout, "errors_are_estimates": is_estimate, "tensors": tensors}, indent=2))
        return

    _print_table([entry for entry in entries if len(entry.shape) > 1])
    fp8 = [entry for entry in entries if entry.block]
    layout_text = stored.layout or f"not quantized. Errors and FP8 sizes are for blocks of {_shape_text(block)}"
    print(f"\nLayout: {layout_text}.")
    stored_size = _megabytes(sum(entry.stored_bytes for entry in entries))
    fp8_size = _megabytes(sum(entry.fp8_bytes for entry in entries))
    print(f"Size: {stored_size}." if stored.layout else f"Size: {stored_size}, and {fp8_size} once quantized.")
    print(f"FP8: {len(fp8)} of {len(entries)} tensors, in {_megabytes(sum(entry.fp8_bytes for entry in fp8))}.")
    if fp8:
        worst = max(fp8, key=lambda entry: (math.isnan(entry.error or 0), entry.error or 0))
        print(f"Largest error: {worst.error:.2%} of the weight's norm, in {worst.name}.")
    if is_estimate:
        print("Errors are estimated from the FP8 values. Pass --original to measure them.")


def _print_table(entries: Sequence[Entry]) -> None:
    """Print one aligned row per tensor."""
    rows = [("tensor", "shape", "dtype", "size", "block", "error")]
    for entry in entries:
        block, error = (_shape_text(entry.block), f"{entry.error:.2%}") if entry.block else ("unquantized", "")
        shape, size = _shape_text(entry.shape), _megabytes(entry.stored_bytes)
        rows.append((entry.name, shape, _dtype_name(entry), size, block, error))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")


def _dtype_name(entry: Entry) -> str:
    return str(entry.dtype).removeprefix("torch.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"


def _shape_text(sides: Sequence[int]) -> str:
    return "x".join(map(str, sides))


def _block_size(text: str) -> Block:
    """Parse a block size such as "1x32", or "128" for a square block."""
    sides = re.fullmatch(r"([1-9]\d*)(?:\s*[xX,]\s*([1-9]\d*))?", text.strip())
    if sides is None:
        raise argparse.ArgumentTypeError(f"expected rows and columns, such as 128x128 or 1x32, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description="Create and inspect checkpoints with FP8 weights.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    quantize = commands.add_parser("quantize", help="write an FP8 copy of a checkpoint")
    quantize.add_argument("source", metavar="SRC", help="a folder, or a name on the Hub")
    quantize.add_argument("destination", metavar="DST", type=Path, help="a new or empty folder")
    inspect = commands.add_parser("inspect", help="show a checkpoint's layout, sizes, and FP8 error by layer")
    inspect.add_argument("source", metavar="PATH", help="a folder, or a name on the Hub; FP8 or not")
    inspect.add_argument("--original", metavar="SRC", help="the unquantized checkpoint, to measure errors against")
    inspect.add_argument("--json", action="store_true", help="print JSON, with every tensor")
    for command, run in ((quantize, _quantize), (inspect, _inspect)):
        command.set_defaults(run=run)
        sizes = f"default: {_shape_text(MODEL_BLOCK)}; vLLM needs {_shape_text(_VLLM_BLOCK)}"
        command.add_argument("--block-size", type=_block_size, metavar="RxC", help=sizes)
        command.add_argument(
            "--skip", action="extend", nargs="+", default=[], metavar="NAME", help="modules not to quantize"
        )
        command.add_argument("--revision", help="a branch, tag or commit on the Hub")
        command.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's custom model code")
    return parser
