"""The micro-batches add up to the gradient of the whole batch."""

import copy
import random
import subprocess
import sys
from collections import UserDict, namedtuple
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from elbowroom.memory_utils import MicroBatcher, clear_device_cache, track_memory


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)).double()


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def limited(model, limit, where="forward", sizes=None):
    """A loss function that fails on over `limit` rows."""

    def check(rows):
        if rows > limit:
            raise torch.OutOfMemoryError

    def loss(micro_batch):
        rows = len(micro_batch["x"])
        sizes is None or sizes.append(rows)
        layers = getattr(model, "module", model)
        fail = {
            "forward": lambda *_: check(rows),
            "backward": lambda _, __, output: output.register_hook(lambda _: check(rows)) and None,
        }
        with layers[0].register_forward_hook(fail[where]):
            return F.cross_entropy(model(micro_batch["x"]).flatten(0, 1), micro_batch["labels"].flatten())

    return loss


def tokens(rows, seed=0):
    source = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (rows, 6), generator=source)
    labels[torch.arange(6) >= torch.randint(6, (rows, 1), generator=source)] = -100  # Some rows have no label at all.
    labels[:1, 0] = 1
    return {"x": torch.randn(rows, 6, 3, generator=source, dtype=torch.float64), "labels": labels}


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_and_failures(quick, seed):
    rng, model, plain = random.Random(seed), network(), network()
    batcher = MicroBatcher(model, weight="tokens", grow_after=1, max_size=rng.choice([None, 7]))
    for step in range(4):  # Gradients accumulate over the steps.
        batch, where = tokens(rng.randint(1, 20), seed + step), rng.choice(["forward", "backward"])
        (expected := limited(plain, 99)(batch)).backward()
        before = gradients(model)
        assert_close(batcher.backward(batch, limited(model, rng.randint(1, 8), where)), expected)
        assert_close(gradients(model), gradients(plain))
        assert all(old is None or old is new for old, new in zip(before, gradients(model), strict=True))


def test_a_late_failure_in_backward_and_what_lies_outside_the_model(quick):
    def run(backward):
        model, encoder, scale = network(), network()[:1], torch.tensor(2.0, requires_grad=True)
        scale.grad, x, calls = torch.tensor(1.0), torch.randn(12, 3, dtype=torch.float64), iter(range(99))

        def loss(micro_batch):
            def fail(_):
                if next(calls) == 2:
                    raise MemoryError

            hidden = model[0](micro_batch[:, :3])
            hidden.register_hook(fail)
            return (model[1:](hidden) * scale).square().mean()

        backward(model, encoder(x).sin(), loss)
        return gradients(model), gradients(encoder), scale.grad

    expected = run(lambda _, batch, loss: loss(batch).backward())
    assert_close(run(lambda model, batch, loss: MicroBatcher(model, max_size=4).backward(batch, loss)), expected)


@pytest.mark.parametrize(("limit", "error", "message"), [(0, RuntimeError, "even alone"), (99, KeyError, "bug")])
def test_an_error_leaves_the_gradients_as_they_were(quick, limit, error, message):
    model, calls = network(), iter([True, True])
    limited(model, 99)(tokens(3)).backward()
    before = copy.deepcopy(gradients(model))

    def loss(micro_batch):
        return limited(model, limit, "backward")(micro_batch) if limit == 0 or next(calls, False) else {}["bug"]

    with pytest.raises(error, match=message):
        MicroBatcher(model, weight="tokens", max_size=2).backward(tokens(12), loss)
    assert_close(gradients(model), before, rtol=0, atol=0)


def test_the_size_is_remembered_and_grows_again(quick):
    model, batch = network(), tokens(16)
    batcher = MicroBatcher(model, grow_after=2)

    def sizes(limit):
        batcher.backward(batch, limited(model, limit, sizes=(seen := [])))
        return seen

    assert [sizes(4), sizes(4), sizes(4)] == [[16, 8, 4, 4, 4, 4], [4] * 4, [6, 4, 4, 4, 4]]
    assert sum(sizes(4)[0] > 4 for _ in range(30)) == 3  # Growing is tried less and less often.
    assert [sizes(16) for _ in range(40)][-1] == [16]


Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: list(x),
        lambda x: [{"text": str(row)} for row in x],
        lambda x: [x, x[:, 0].long()],
        lambda x: [{"x": x}, x, tuple(map(str, x))],
        lambda x: Pair(x, x.tolist()),
        lambda x: UserDict(a={"b": (x, None)}, flag=True, name="text", positions=torch.ones(1, 9), t=torch.tensor(1)),
    ],
)
def test_micro_batches_have_the_batchs_structure(build):
    model, x, micro_batches = nn.Linear(1, 1), torch.arange(10.0).view(5, 2), []
    MicroBatcher(model, max_size=3).backward(
        build(x), lambda micro_batch: micro_batches.append(micro_batch) or model.bias
    )
    assert repr(micro_batches) == repr([build(x[:3]), build(x[3:])])
    assert type(micro_batches[0]) is type(build(x))
    assert_close(model.bias.grad, torch.ones(1))


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"a": torch.ones(4), "b": [1, 2]}, {}, r"batch\['b'\] has 2 rows, and batch\['a'\] has 4"),
        ([torch.ones(4, 2), torch.ones(4, 1)], {}, "its fields or its examples"),
        ({"a": torch.ones(4), "num_items_in_batch": 9}, {}, "twice"),
        (3, {}, "no tensor or list"),
        (torch.ones(2), {}, "mean loss"),
        (torch.ones(2), {"weight": "tokens"}, '"labels"'),
        (torch.ones(2), {"weight": "rows"}, "`weight` must be"),
        (torch.ones(2), {"weight": lambda _: -1}, "finite number"),
        (torch.ones(2), {"max_size": 0}, "max_size"),
    ],
)
def test_bad_input_is_named(batch, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MicroBatcher(network(), **options).backward(batch, lambda micro_batch: micro_batch)


def test_a_language_model_under_a_real_budget(device, room, held):
    transformers = pytest.importorskip("transformers")
    clear_device_cache(garbage_collection=True)  # Otherwise the model pins large blocks that earlier tests left cached.
    config = transformers.LlamaConfig(
        vocab_size=16384, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    model, ids = transformers.LlamaForCausalLM(config).to(device), torch.randint(16384, (24, 64), device=device)
    labels = ids.masked_fill((torch.arange(64) > torch.randint(20, (24, 1))).to(device), -100)
    batch = transformers.BatchEncoding({"input_ids": ids, "labels": labels})
    (loss := model(**batch).loss).backward()
    expected, batcher, before = [loss.detach(), gradients(model)], MicroBatcher(model, weight="tokens"), held()
    model.zero_grad()
    with room(128), track_memory(device) as report:
        with pytest.raises(RuntimeError, match="memory"):
            model(**batch).loss.backward()
        model.zero_grad()
        loss = batcher.backward(batch, lambda micro_batch: model(**micro_batch).loss)
    assert_close([loss, gradients(model)], expected, rtol=1e-4, atol=1e-7)
    assert 1 < batcher.size < 24
    assert (report.device or report.host).peak < before + 136 * 2**20


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meet", timedelta(seconds=30), world_size=2, rank=rank)
    plain, inner = network(), network()
    inner.register_buffer("shared", torch.tensor([rank]))
    model = nn.parallel.DistributedDataParallel(inner, gradient_as_bucket_view=True)
    batcher = MicroBatcher(model, weight="tokens", grow_after=1)

    def step(seed, counts, limits, where):
        batches = [tokens(count, seed + index) for index, count in enumerate(counts)]
        loss = batcher.backward(batches[rank], limited(model, limits[rank], where))
        whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
        (expected := limited(plain, 99)(whole)).backward()
        assert_close(loss, expected, check_dtype=False, rtol=1e-6, atol=0)

    def plain_step():
        for module in (model, plain):
            limited(module, 99)(tokens(4)).backward()

    plain_step()  # After this, DDP rebuilds its buckets in the next forward.
    inner.shared.fill_(rank + 5)
    step(0, (9, 5), (99, 2), "forward")
    assert inner.shared == 5
    with model.no_sync():
        step(2, (8, 8), (3, 99), "backward")
    step(4, (7, 0), (99, 1), "backward")
    assert_close(gradients(model), gradients(plain))
    with pytest.raises(RuntimeError, match=["Another rank failed", "even alone"][rank]):
        step(6, (4, 4), (99, 0), "backward")
    with pytest.raises((RuntimeError, TypeError), match=["no tensor", "Another rank's batch"][rank]):
        batcher.backward([None, tokens(2)][rank], limited(model, 99))
    plain_step()
    assert_close(gradients(model), gradients(plain))

    model.zero_grad()
    batcher.backward(tokens(2), lambda _: inner[2 * rank].bias.sum())  # The ranks use different parameters.
    assert_close([inner[0].bias.grad.unique().item(), inner[2].bias.grad.unique().item()], [0.5, 0.5])
    assert inner[0].weight.grad is None
    with pytest.raises(ValueError, match="was not given"):
        MicroBatcher(inner).backward(tokens(2), limited(model, 99))
    with pytest.raises(ValueError, match="static_graph"):
        MicroBatcher(nn.parallel.DistributedDataParallel(network(), static_graph=True))
    dist.destroy_process_group()


def test_one_of_two_ranks_runs_out(tmp_path):

    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
