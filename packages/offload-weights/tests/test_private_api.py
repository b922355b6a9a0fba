"""Contract tests: each one fails if PyTorch or transformers changes a private behaviour that the package relies on."""

import weakref

import pytest
import torch
from torch import nn

from elbowroom.offload_weights import private_api

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    """A minimal tensor without memory, which records the operators that reach it."""

    __torch_function__ = private_api.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, values, calls, **options):
        tensor = private_api.make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device="cpu", **options
        )
        tensor.values_, tensor.calls = values, calls
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        wrapper = next(leaf for leaf in private_api.tree_leaves(args) if isinstance(leaf, cls))
        wrapper.calls.append(func)
        result = func(*private_api.tree_map_only(cls, lambda arg: arg.values_, args), **kwargs or {})
        return cls.of(result, wrapper.calls) if func.is_view else result


def test_a_wrapper_subclass_has_a_layout_and_receives_operators():
    tensor = Wrapper.of(torch.ones(3, 4)[1:].t(), calls := [])
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == ((4, 2), (1, 4), 4)
    assert type(tensor.double()) is torch.Tensor
    assert calls == [private_api.TO_COPY]


def test_a_wrapper_subclass_can_override_data_and_requires_grad():
    class Overriding(Wrapper):
        data = property(lambda self: super().data, lambda self, _: self.calls.append("data"))
        requires_grad = property(lambda self: super().requires_grad, lambda self, _: self.calls.append("requires_grad"))

    tensor = Overriding.of(torch.ones(2), calls := [])
    tensor.data, tensor.requires_grad = torch.zeros(2), True
    assert calls == ["data", "requires_grad"]
    assert (tensor.data.shape, tensor.requires_grad) == ((2,), False)


def test_the_flag_makes_a_subclass_a_parameter():
    tensor = Wrapper.of(torch.ones(2), [])
    assert not isinstance(tensor, nn.Parameter)
    setattr(tensor, private_api.PARAMETER_FLAG, True)
    assert isinstance(tensor, nn.Parameter)


def test_operators_describe_views_and_edits():
    assert private_api.schema_of(aten.add_.Tensor).is_mutable
    edited, other, _ = private_api.schema_of(aten.add_.Tensor).arguments
    assert (edited.name, edited.alias_info.is_write, other.alias_info) == ("self", True, None)
    assert not private_api.schema_of(aten.t.default).arguments[0].alias_info.is_write
    assert (aten.t.default.is_view, aten.t.default.namespace, aten.t.default.overloadpacket.__name__) == (
        True,
        "aten",
        "t",
    )
    assert torch.Tag.inplace_view in aten.t_.default.tags


def test_the_unsafe_view_shares_storage_without_being_a_view():
    result = private_api.UNSAFE_VIEW(tensor := torch.ones(4), [2, 2])
    assert private_api.shares_storage(result, tensor)
    assert not private_api.shares_storage(tensor.clone(), tensor)
    assert (private_api.is_view(result), private_api.is_view(tensor[1:])) == (False, True)


def test_a_composite_operator_decomposes():
    assert (private_api.is_composite(aten.reshape.default), private_api.is_composite(aten.t.default)) == (True, False)
    result = private_api.decompose(aten.reshape.default, (Wrapper.of(torch.ones(4), calls := []), [2, 2]), {})
    assert (result.shape, calls) == ((2, 2), [aten.view.default])


def test_swapping_works_while_a_graph_refers_to_the_tensor():
    x, weight, other = torch.ones(2, requires_grad=True), torch.full((2,), 3.0), torch.zeros(5)
    loss = (x * weight).sum()
    private_api.swap_tensor_impl(weight, other)
    assert (weight.shape, other.shape) == ((5,), (2,))
    assert torch.autograd.grad(loss, x)[0].tolist() == [3, 3]


def test_assigning_a_guarded_wrapper_to_data_calls_the_fallback():
    from elbowroom.offload_weights.stream.binding import _refuse_use  # A process can register only one fallback.

    guard, _ = private_api.data_assignment_guard(_refuse_use)
    wrapper, plain = Wrapper.of(torch.ones(2), [], **guard), torch.zeros(2)
    assert wrapper.sum() == 2
    plain.data = wrapper
    with pytest.raises(RuntimeError, match="assigned to this tensor's `data`"):
        plain.sum()


def test_running_calls_and_the_backward_pass_are_visible():
    seen = []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((private_api.running_calls(), private_api.backward_pass_id() != -1))
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append((private_api.running_calls() == [id(ctx)], private_api.backward_pass_id() != -1))
            return grad

    class Inner(nn.Module):
        def forward(self, x):
            return Function.apply(x)

    model = nn.Sequential(Inner())
    model(torch.ones(1, requires_grad=True)).backward()
    assert seen == [([id(model[0]), id(model)], False), (True, True)]


def test_a_callback_runs_after_the_last_gradient_and_before_backward_returns():
    first, seen = torch.ones(1, requires_grad=True), []
    (second := 3 * first).register_hook(lambda _: private_api.after_backward(lambda: seen.append(first.grad.item())))
    second.backward()
    assert seen == [3]


def test_the_compiler_skips_a_function_and_what_it_calls():
    def inner(x):
        return x + torch.compiler.is_compiling()

    def outer(x):
        return inner(x)

    private_api.skip_compilation(outer)
    assert torch.compile(outer, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(inner, backend="eager")(torch.zeros(())) == 1


def test_tree_functions_reach_into_containers_and_model_outputs():
    from transformers.modeling_outputs import CausalLMOutput

    tree = {"a": [1, (torch.ones(()),)], "b": CausalLMOutput(logits=torch.ones(()))}
    doubled = private_api.tree_map_only(torch.Tensor, lambda tensor: tensor * 2, tree)
    assert private_api.tree_leaves(doubled) == [1, 2, 2]
    assert doubled["b"].logits == 2


def test_a_weak_dictionary_takes_tensors_as_keys():
    values, tensor = private_api.WeakIdKeyDictionary(), torch.ones(2)
    values[tensor] = copy = torch.ones(2)
    copy = weakref.ref(copy)
    assert values[tensor] is copy()
    del tensor
    assert copy() is None


def test_storages_are_told_apart_by_cdata():
    tensor, other = torch.ones(2), torch.ones(2)
    assert tensor.untyped_storage()._cdata == tensor[1:].untyped_storage()._cdata != other.untyped_storage()._cdata


def test_from_pretrained_keeps_tensor_subclasses_without_reading_them(make_model):
    model, calls = make_model(), []
    tensors = {name: Wrapper.of(tensor, calls) for name, tensor in model.state_dict().items()}
    loaded = type(model).from_pretrained(None, config=model.config, state_dict=tensors, use_kernels=False)
    assert {type(parameter) for parameter in loaded.parameters()} == {Wrapper}
    assert all(func.is_view for func in calls)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_emptying_the_pinned_cache_frees_unused_buffers():
    torch.empty(2**22, dtype=torch.uint8, pin_memory=True)
    cached = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    private_api.empty_pinned_cache()
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= cached - 2**22


def test_gradient_hooks_follow_a_tensor_to_new_contents():
    weight, seen = nn.Parameter(torch.ones(2)), []
    weight.register_hook(lambda _: seen.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    private_api.swap_tensor_impl(weight, torch.zeros(3, requires_grad=True))
    private_api.rebind_hooks(weight)
    weight.sum().backward()
    assert seen == ["before", "after"]


def test_a_tensor_that_is_loaded_to_the_meta_device_says_where_its_bytes_are(tmp_path):
    torch.save([torch.zeros(9), values := torch.arange(5, dtype=torch.uint8)], path := tmp_path / "state.pt")
    start = private_api.checkpoint_offset(torch.load(path, map_location="meta", weights_only=True)[1])
    assert list(path.read_bytes()[start : start + 5]) == values.tolist()
