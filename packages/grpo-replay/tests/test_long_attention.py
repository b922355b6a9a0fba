"""Attention over long sequences holds neither its scores nor a mask."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from elbowroom.grpo_replay.model.forward.attention_kernels import gpu_attention_for_any_length

LENGTH = 2048


class LargestTensor(TorchDispatchMode):
    """The bytes of the largest storage that any operator gives on one kind of device."""

    def __init__(self, device):
        super().__init__()
        self.device, self.bytes = device, 0

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.bytes = max([self.bytes, *(t.untyped_storage().nbytes() for t in tensors if t.device.type == self.device)])
        return result


def largest_in_a_pass(policy, group):
    with LargestTensor(policy.device.type) as largest, policy.scoring([group], training=True) as scores:
        scores.logps.sum().backward()
    return largest.bytes


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("prompt", "completion"), [(8, LENGTH), (LENGTH * 2, LENGTH // 2)])
def test_a_long_completion_holds_nothing_quadratic(
    make_model, make_policy, make_group, device, prompt, completion, bf16
):
    policy = make_policy(make_model(num_hidden_layers=1), device, bf16=bf16 and device == "cuda")
    assert largest_in_a_pass(policy, make_group([5] * prompt, [[6] * completion])) < LENGTH**2 // 2


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_windows_caps_and_sinks_hold_nothing_quadratic(make_model, make_policy, make_group, device, kind):
    model = make_model(kind, head_dim=8, sliding_window=700, intermediate_size=8, num_local_experts=4)
    model.set_attn_implementation("eager")
    assert largest_in_a_pass(make_policy(model, device), make_group([5] * 8, [[6] * LENGTH])) < LENGTH**2 // 2


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_grouped_heads_wider_than_256_are_fused(make_model, make_policy, make_group):
    model = make_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, head_dim=264)
    policy = make_policy(model, "cuda", bf16=True, share_prompts=False)
    assert largest_in_a_pass(policy, make_group([5] * 8, [[6] * LENGTH])) < 2 * LENGTH**2


@pytest.mark.parametrize(("kind", "bf16"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_uneven_rows_that_cannot_share_a_prompt_get_no_mask(make_model, make_policy, make_group, device, kind, bf16):
    model = make_model(kind, num_hidden_layers=1, intermediate_size=8, router_aux_loss_coef=0.1)
    policy = make_policy(model, device, share_prompts=False, bf16=bf16 and device == "cuda")
    assert largest_in_a_pass(policy, make_group([5] * LENGTH, [[6] * 9, [7]])) < LENGTH**2 // 2


def test_the_balancing_loss_leaves_padding_out(make_model, make_policy, make_group, device):
    model = make_model("mixtral", router_aux_loss_coef=0.1).to(device)
    ids = torch.tensor([[4, 5, 6, 7, 8], [4, 5, 0, 0, 0]], device=device)
    expected = model(input_ids=ids, attention_mask=(ids > 0).long(), output_router_logits=True).aux_loss
    policy = make_policy(model, device, share_prompts=False)
    with policy.scoring([make_group([4, 5], [[6, 7, 8, 9], [9]])], training=False) as scores:
        torch.testing.assert_close(scores.router_loss, expected)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_windows_mask_is_held_once_for_all_rows(make_model, make_policy, make_group):
    policy = make_policy(
        make_model("mistral", num_hidden_layers=1, sliding_window=64), "cuda", bf16=True, share_prompts=False
    )
    assert largest_in_a_pass(policy, make_group([5] * 1022, [[6] * 3] * 3 + [[7]])) <= 2 * 1024**2


def test_the_last_thread_to_leave_puts_the_process_back_as_it_was():
    def state():
        return torch.backends.cuda.cudnn_sdp_enabled(), transformers.AttentionInterface()["sdpa"]

    before, first, second = state(), gpu_attention_for_any_length(), gpu_attention_for_any_length()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert (before[0], state()[0]) == (True, False)
    assert state() == before
