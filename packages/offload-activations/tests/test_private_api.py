"""Contract tests: each one fails if PyTorch changes a private behaviour that the package relies on."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from elbowroom.offload_activations import private_api


def test_each_backward_pass_has_its_own_id():
    x, ids = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: ids.append(private_api.backward_pass_id()))
    for _ in range(2):
        (x * 2).backward()
    assert private_api.backward_pass_id() == -1
    assert len({-1, *ids}) == 3


def test_views_share_a_storage_id_and_each_counts_as_one_use():
    tensor, other = torch.ones(4), torch.ones(4)
    storage = tensor.untyped_storage()
    key = private_api.storage_id(storage)
    assert private_api.storage_use_count(key) == 2
    view = tensor[1:]
    assert private_api.storage_id(view.untyped_storage()) == key != private_api.storage_id(other.untyped_storage())
    assert private_api.storage_use_count(key) == 3


def test_the_version_counts_edits_through_an_alias_and_not_assignments_to_data():
    tensor = torch.ones(4)
    alias, before = tensor.detach(), private_api.version_of(tensor)
    tensor[1:].mul_(2)
    alias.data = torch.empty(0)
    assert private_api.version_of(alias) == before + 1


def test_a_view_of_a_parameter_has_it_as_its_base():
    weight = nn.Parameter(torch.ones(2, 3))
    assert private_api.base_of(weight.t()[1:]) is weight
    assert private_api.base_of(weight) is None


def test_a_negative_view_sets_the_bit_and_shares_memory():
    view = private_api.negative_view(tensor := torch.ones(2))
    assert (view.is_neg(), view.data_ptr(), view.resolve_neg().tolist()) == (True, tensor.data_ptr(), [-1, -1])


def test_only_a_tensor_without_memory_is_a_zero_tensor():
    assert private_api.is_zero_tensor(torch._efficientzerotensor(2))
    assert not private_api.is_zero_tensor(torch.zeros(2))


def test_wrappers_hold_their_module_under_the_listed_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrappers = [torch.compile(nn.Linear(1, 1), backend="eager"), checkpoint_wrapper(nn.Linear(1, 1))]
    names = {name for wrapper in wrappers for name, _ in wrapper.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == set(private_api.WRAPPER_ATTRIBUTES)


def test_the_compiler_is_loaded_only_by_compile_and_then_skips_a_hook():
    code = """
import torch
from elbowroom.offload_activations.private_api import skip_compilation
def hook(x):
    return x + torch.compiler.is_compiling()
assert skip_compilation(hook) is hook
assert torch.compile(hook, backend="eager")(torch.zeros(())) == 1
skipped = skip_compilation(hook)
assert torch.compile(lambda x: skipped(x), backend="eager")(torch.zeros(())) == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_forward_hooks_are_removed_from_a_copied_module():
    calls, module = [], nn.Identity()

    def removed(*_):
        calls.append("removed")

    module.register_forward_pre_hook(removed)
    module.register_forward_hook(removed, always_call=True)
    module.register_forward_hook(lambda *_: calls.append("kept"))
    private_api.remove_forward_hooks(clone := copy.deepcopy(module), [removed])
    clone(1)
    assert calls == ["kept"]
    assert not clone._forward_hooks_always_called


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_emptying_the_pinned_cache_frees_unused_buffers():
    torch.empty(2**22, dtype=torch.uint8, pin_memory=True)
    cached = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    private_api.empty_pinned_cache()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= cached - 2**22
