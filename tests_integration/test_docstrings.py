"""Every public name of every package documents itself and its arguments."""

import inspect
import re
from importlib import import_module

import pytest

MODULES = ["fp8_kernels", "grpo_replay", "grpo_replay.rewards", "memory_utils", "offload_activations"]
MODULES += ["offload_weights", "valuehead"]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("elbowroom")


def public_callables(module):
    """Yield each public function, class and method, with the function whose arguments its docstring describes."""
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            yield name, value, value
            continue
        yield name, value, vars(value).get("__init__")  # An inherited one is described by its own class.
        for member_name, member in inspect.getmembers(value, inspect.isroutine):
            if not member_name.startswith("_") and is_ours(member):
                yield f"{name}.{member_name}", member, member


@pytest.mark.parametrize("module_name", MODULES)
def test_public_names_describe_their_arguments(module_name):
    faults = []
    for name, value, function in public_callables(import_module(f"elbowroom.{module_name}")):
        if not callable(value) or not is_ours(value):
            continue
        if not (text := inspect.getdoc(value)):
            faults.append(f"{name} has no docstring")
        elif is_ours(function):
            text += (inspect.getdoc(function) or "") if function is not value else ""
            arguments = [a for a in inspect.signature(function).parameters if a not in ("self", "cls") and a[0] != "_"]
            faults += [f"{name} does not describe `{a}`" for a in arguments if not re.search(rf"\b{a}\b", text)]
    assert not faults
