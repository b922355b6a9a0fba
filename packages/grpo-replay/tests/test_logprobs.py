import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from elbowroom.grpo_replay import chunked_logprobs
from elbowroom.grpo_replay.model.forward import head_gradient
from elbowroom.grpo_replay.model.forward.head import OutputHead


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


@pytest.mark.parametrize("seed", range(6))
def test_a_trainable_heads_single_gradient_equals_plain_autograds(make_model, monkeypatch, seed):
    rng = random.Random(seed)
    model = make_model(rng.choice(["llama", "gemma2"]), tie_word_embeddings=bool(seed % 2)).double()
    head, temperature, entropy_grad = OutputHead(model), rng.choice([1.0, 0.7]), seed > 2
    monkeypatch.setattr(head_gradient, "chunk_tokens", lambda *_, **__: rng.randint(1, 9))
    torch.manual_seed(seed)
    inputs, targets = torch.randint(head.out_features, (2, rng.randint(1, 30)))
    scales = torch.randn(2, len(targets))

    def gradients(score):
        model.zero_grad()
        logps, entropy = score(model.get_input_embeddings()(inputs).tanh() * 9)
        (logps * scales[0] + entropy * scales[1] * entropy_grad).sum().backward()
        return logps, entropy, [weight.grad for weight in model.parameters() if weight.grad is not None]

    def plain(rows):
        logps = (head(rows).float() / temperature).log_softmax(-1)
        return logps.gather(1, targets[:, None])[:, 0], -(logps.exp() * logps).sum(-1)

    options = {"temperature": temperature, "entropy_grad": entropy_grad}
    assert head_gradient.has_plain_trainable_weight(head)
    got = gradients(lambda rows: head_gradient.trainable_head_logprobs(rows, head, targets, **options))
    torch.testing.assert_close(got, gradients(plain), rtol=1e-4, atol=1e-5)
