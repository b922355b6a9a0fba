"""The `merge` command."""

import argparse
from typing import Any

from .job import Job
from .train import bitsandbytes_config, model_setup_errors


def add_merge_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="The adapter's folder or Hub name.")
    parser.add_argument("output_dir", metavar="OUT", help="A new or empty folder.")
    parser.add_argument("--base", metavar="MODEL", help="Default: the base model that the adapter names.")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="Default: the base checkpoint's.")
    rounding = parser.add_mutually_exclusive_group()
    rounding.add_argument(
        "--original-weights", action="store_true", help="Merge into the base as it is stored, even after FP8 or QLoRA."
    )
    rounding.add_argument(
        "--load-in-4bit", action="store_true", help="The run's base was in NF4, and the adapter has no record of that."
    )
    parser.add_argument("--use-bnb-nested-quant", action="store_true", help="That run had double quantization too.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Let the base's repository run its own code.")


def merge(adapter: str, output_dir: str, load_in_4bit: bool, use_bnb_nested_quant: bool, **options: Any) -> None:
    from ..merge.merge import merge_adapter

    job = Job(load_in_4bit=True, use_bnb_nested_quant=use_bnb_nested_quant)
    with model_setup_errors():
        quantization = bitsandbytes_config(job, None) if load_in_4bit or use_bnb_nested_quant else None
        merge_adapter(adapter, output_dir, quantization_config=quantization, **options)
    print(f"The merged model is in {output_dir}.")
