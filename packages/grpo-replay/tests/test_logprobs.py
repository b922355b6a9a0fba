import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from elbowroom.grpo_replay import chunked_logprobs


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_equal_the_whole_logits(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([(1,), (13,), (3, 5), (2, 1, 4)])
    head = nn.Linear(8, rng.randint(2, 50), bias=rng.random() < 0.5, device=device).requires_grad_(seed % 2 == 0)
    hidden = torch.randn(*shape, 16, device=device)[..., ::2].requires_grad_()
    targets = torch.randint(head.out_features, shape, device=device)
    temperature, entropy_grad = rng.choice([1.0, 0.6]), seed % 3 == 0
    inputs = [hidden, *(weight for weight in head.parameters() if weight.requires_grad)]
    upstream = torch.randn(2, *shape, device=device)

    full = torch.distributions.Categorical(logits=head(hidden) / temperature)
    expected = torch.stack([full.log_prob(targets), full.entropy() if entropy_grad else full.entropy().detach()])
    options = {"temperature": temperature, "chunk_size": rng.choice([None, 1, 4]), "entropy_grad": entropy_grad}
    got = torch.stack(chunked_logprobs(hidden, head, targets, **options))

    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs, upstream) for value in (got, expected)))


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("trainable", [False, True])
def test_the_whole_logits_never_exist_and_none_are_kept(trainable):
    tokens, vocabulary = 1000, 30_000
    head = nn.Linear(4, vocabulary).requires_grad_(trainable)
    hidden = torch.randn(tokens, 4, requires_grad=True)
    saved = []

    def note(tensor):
        if tensor.data_ptr() != head.weight.data_ptr():
            saved.append(tensor.numel())
        return tensor

    with LargestTensor() as watch:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logps, _ = chunked_logprobs(hidden, head, torch.randint(vocabulary, (tokens,)))
        logps.sum().backward()
    assert vocabulary < watch.largest < tokens * vocabulary / 6
    assert sum(saved) < vocabulary


@pytest.mark.parametrize("entropy_grad", [False, True])
def test_impossible_tokens_leave_everything_finite(entropy_grad):
    head = nn.Linear(4, 5).requires_grad_(False)
    head.bias[0] = -torch.inf
    hidden = torch.randn(3, 4, requires_grad=True)
    logps, entropy = chunked_logprobs(hidden, head, torch.tensor([1, 2, 3]), entropy_grad=entropy_grad)
    (logps + 3 * entropy).sum().backward()
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=head(hidden)[:, 1:]).entropy())
    assert hidden.grad.isfinite().all()


def test_mismatched_targets_are_refused():
    with pytest.raises(ValueError, match="does not match"):
        chunked_logprobs(torch.zeros(2, 3, 4), nn.Linear(4, 5), torch.zeros(3, 2, dtype=torch.long))
