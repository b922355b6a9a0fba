"""Training all weights: streamed trainable weights, spilled gradients, the offloaded optimizer and saved state."""

import copy
import errno
import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from elbowroom.offload_weights import (
    OffloadedOptimizer,
    load_state,
    load_streamed,
    save_state,
    stream_weights,
    streamed_copy,
    streaming_handle,
)
from elbowroom.offload_weights.stream.gradient import Gradient
from elbowroom.offload_weights.tiers import buffer, download, stores

WIDE = {"vocab_size": 320, "hidden_size": 144, "intermediate_size": 208}  # Its matrices are large enough to spill.
OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=1e-2),
    "fused adamw": lambda groups: torch.optim.AdamW(groups, lr=1e-2, fused=True),
    "amsgrad": lambda groups: torch.optim.Adam(groups, lr=1e-2, amsgrad=True, weight_decay=0.1, foreach=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1),
    "nesterov": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adadelta": torch.optim.Adadelta,
    "adamax": torch.optim.Adamax,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, momentum=0.5, centered=True),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module in (buffer, download):
        monkeypatch.setattr(module, "PIECE", 2**13)


@pytest.fixture
def pair(make_model, device, stream):
    """A resident model, and a copy of it whose trainable weights are streamed."""

    def make(architecture="llama", dtype=torch.float32, options=None, **config):
        resident = make_model(architecture, **WIDE | config).train().to(device, dtype)
        streamed = copy.deepcopy(resident)
        stream(streamed, trainable=True, **options or {})
        return resident, streamed

    return make


@pytest.fixture
def equal(device, same):
    """Bit-equal on a CPU. A GPU rounds the resident run's update in another way than the CPU does."""
    return (
        same
        if device == "cpu"
        else lambda got, expected: torch.testing.assert_close(got, expected, rtol=1e-3, atol=2e-3)
    )


def loss_of(model, seed, autocast=None):
    torch.manual_seed(seed)
    tokens = torch.randint(2, 96, (2, 9)).to(model.device)
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        return model(tokens, labels=tokens).loss


def groups_of(model):
    weights = list(model.parameters())
    return [
        {"params": [w for w in weights if w.ndim > 1]},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0},
    ]


def train(model, optimizer, steps=range(3), clip=None, autocast=None, schedule=None):
    for step in steps:
        for part in range(2):
            loss_of(model, 2 * step + part, autocast).backward()
        if clip:
            clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if schedule:
            schedule.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
    return values_of(model)


def values_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def grads_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def is_streamed(tensor):
    return getattr(tensor, "is_streamed", False)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_equal_a_resident_runs(pair, equal, name):
    (resident, streamed), results = pair(tie_word_embeddings=True), []
    start = values_of(resident)
    for model, optimizer in [
        (resident, OPTIMIZERS[name](groups_of(resident))),
        (streamed, OffloadedOptimizer(OPTIMIZERS[name](groups_of(streamed)))),
    ]:
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=2)
        results.append(train(model, optimizer, schedule=schedule))
    equal(results[1], results[0])
    assert all(not torch.equal(start[name], results[1][name]) for name in start)
    assert streamed.lm_head.weight is streamed.model.embed_tokens.weight


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gpt2", "mixtral"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_bit_equal_and_leave_the_device(pair, same, architecture, checkpointing):
    resident, streamed = pair(architecture, **{} if architecture == "gpt2" else {"head_dim": 36})
    for model in (resident, streamed):
        if checkpointing:
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        for seed in range(3):
            loss_of(model, seed).backward()
    same(grads_of(streamed), grads_of(resident))
    assert all(is_streamed(weight.grad) == (weight.numel() > 2**14) for weight in streamed.parameters())


def test_each_gradient_has_left_before_the_next_layers_is_made(device, stream):
    model, seen = nn.Sequential(*(nn.Linear(160, 160, bias=False) for _ in range(4))).to(device), []
    stream(model, trainable=True)
    for layer in model:
        layer.weight.register_hook(
            lambda _: seen.append([is_streamed(w.grad) for w in model.parameters() if w.grad is not None])
        )
    model(torch.randn(2, 160, device=device)).sum().backward()
    assert seen == [[True] * count for count in range(4)]


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2, 1, float("inf")])
def test_clipping_uses_the_global_norm(pair, order, foreach):
    norms, models = [], pair()
    for model in models:
        loss_of(model, 0).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.01, order, foreach=foreach))
        loss_of(model, 1).backward()  # This adds to gradients whose scaling is still deferred.
        clip_grad_value_(model.parameters(), 0.02, foreach=foreach)
    assert norms[0] > 0.01
    torch.testing.assert_close(norms[1], norms[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(grads_of(models[1]), grads_of(models[0]))


def test_a_step_with_an_infinite_gradient_is_skipped(pair, device, equal, same):
    results = []
    for model, wrap in zip(pair(), (lambda optimizer: optimizer, OffloadedOptimizer), strict=True):
        optimizer, scaler = wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9)), torch.amp.GradScaler(device)
        for step in range(3):
            before = values_of(model)
            scaler.scale(loss_of(model, step)).backward()
            if step == 1:
                model.lm_head.weight.grad[300, 7] = float("inf")
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if step == 1:
                same(values_of(model), before)
        results.append((values_of(model), scaler.get_scale()))
    equal(results[1], results[0])


@pytest.mark.parametrize("streams", [False, True])
def test_the_optimizer_and_the_streaming_each_work_alone(pair, equal, streams):
    resident, streamed = pair()
    model = streamed if streams else copy.deepcopy(resident)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    got = train(model, optimizer if streams else OffloadedOptimizer(optimizer))
    equal(got, train(resident, torch.optim.AdamW(resident.parameters(), 1e-2)))


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_under_autocast_the_device_gets_only_narrow_weights(make_model, device, smallest, equal, budget):
    resident = make_model(**WIDE, tie_word_embeddings=True).train().to(device)
    streamed, options = copy.deepcopy(resident), {"trainable": True, "autocast_dtype": torch.bfloat16}
    stats = stream_weights(streamed, budget=budget or smallest(stream_weights, streamed, **options), **options).stats
    expected = train(resident, torch.optim.SGD(resident.parameters(), 0.1), autocast=torch.bfloat16)
    equal(
        train(streamed, OffloadedOptimizer(torch.optim.SGD(streamed.parameters(), 0.1)), autocast=torch.bfloat16),
        expected,
    )
    narrow = sum(weight.numel() * (2 if weight.ndim > 1 else 4) for weight in resident.parameters())
    assert narrow <= stats.resident_bytes + stats.streamed_bytes < 1.01 * narrow
    assert stats.peak_bytes <= stats.budget_bytes
    with torch.no_grad():
        equal(loss_of(streamed, 9, torch.bfloat16), loss_of(resident, 9, torch.bfloat16))


def test_a_cast_from_before_an_update_is_refused(device, stream):
    model, inputs = (
        nn.Sequential(nn.Linear(160, 160), nn.Linear(160, 160)).to(device),
        torch.randn(2, 160, device=device),
    )
    stream(model, trainable=True)
    copied, cast = model[0].weight.detach().to(torch.bfloat16), model[0].weight.to(torch.bfloat16)
    expected, loss = copied.clone(), model(inputs).sum()
    with torch.no_grad():
        model[0].weight.add_(1)
        model[1].weight.add_(1)
    assert torch.equal(copied, expected)
    with pytest.raises(RuntimeError, match="changed after it was cast"):
        cast.sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_master_weights_keep_updates_that_bfloat16_would_lose(pair, device, same):
    resident, streamed = pair(dtype=torch.bfloat16)
    masters = [weight.detach().float().cpu() for weight in resident.parameters()]
    reference = torch.optim.AdamW(masters, 1e-4)
    optimizer = OffloadedOptimizer(
        torch.optim.AdamW(streamed.parameters(), 1e-4), master_weights=None if device == "cuda" else True
    )
    for step in range(4):
        for model in (resident, streamed):
            model.zero_grad()
            loss_of(model, step).backward()
        for master, weight in zip(masters, resident.parameters(), strict=True):
            master.grad = weight.grad.float().cpu()
        reference.step()
        optimizer.step()
        with torch.no_grad():
            for master, weight in zip(masters, resident.parameters(), strict=True):
                weight.copy_(master)
            if step == 1:  # An edit reaches the master too.
                for weight in (masters[-1], resident.lm_head.weight, streamed.lm_head.weight):
                    weight[3].fill_(0.5)
    same(values_of(streamed), values_of(resident))
    same([optimizer.state[weight]["master_weight"].clone() for weight in streamed.parameters()], masters)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_strides_and_dtypes(seed, same):
    rng = random.Random(seed)
    dtype, name = rng.choice([torch.float32, torch.float64, torch.bfloat16]), rng.choice(list(OPTIMIZERS))
    shapes = [[rng.choice([1, 3, 37, 61]) for _ in range(rng.randrange(4))] for _ in range(5)] + [[0, 4], [301, 167]]
    weights = [torch.randn(shape).to(dtype).permute(rng.sample(range(len(shape)), len(shape))) for shape in shapes]
    if "fused" in name:
        weights = [weight.contiguous() for weight in weights]
    resident = nn.ParameterList(weights)
    streamed = copy.deepcopy(resident)
    stream_weights(streamed, budget=max(weight.nbytes for weight in weights) * rng.choice([2, 3]), trainable=True)
    optimizers = OPTIMIZERS[name](resident.parameters()), OffloadedOptimizer(OPTIMIZERS[name](streamed.parameters()))
    for _ in range(6):
        factors = {index: torch.randn(weights[index].shape).to(dtype) for index in rng.sample(range(len(weights)), 4)}
        is_due, set_to_none = rng.random() < 0.7, rng.random() < 0.5
        for model, optimizer in zip((resident, streamed), optimizers, strict=True):
            sum((model[index].square() * factor).sum() for index, factor in factors.items()).backward()
            if is_due:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    same(values_of(streamed), values_of(resident))


def test_a_gradient_that_is_kept_is_not_overwritten(pair, same):
    _, model = pair()
    loss_of(model, 0).backward()
    kept, expected = model.lm_head.weight.grad, model.lm_head.weight.grad.clone()
    model.zero_grad()
    loss_of(model, 1).backward()
    same(kept.clone(), expected)
    assert not torch.equal(model.lm_head.weight.grad, expected)


def test_freezing_casting_and_removing(pair, same):
    resident, streamed = pair()
    for model in (resident, streamed):
        model.requires_grad_(False).requires_grad_(True).model.layers[0].requires_grad_(False)
        model.to(torch.bfloat16)
        loss_of(model, 0).backward()
    assert is_streamed(streamed.lm_head.weight)
    assert is_streamed(streamed.lm_head.weight.grad)
    streaming_handle(streamed).remove()
    for model in (resident, streamed):
        loss_of(model, 1).backward()
    same(grads_of(streamed), grads_of(resident))
    assert not any(is_streamed(weight) or is_streamed(weight.grad) for weight in streamed.parameters())
    assert [weight.requires_grad for weight in streamed.parameters()] == [
        weight.requires_grad for weight in resident.parameters()
    ]


def test_a_larger_budget_keeps_more_weights_and_none_goes_stale(pair, equal):
    resident, streamed = pair()
    handle, optimizer = streaming_handle(streamed), OffloadedOptimizer(torch.optim.SGD(streamed.parameters(), 0.1))
    first, loaded = handle.stats.budget_bytes, []
    for step, budget in enumerate([first, first + 500_000, 2**30, first]):
        handle.set_budget(budget)
        handle.stats.reset()
        train(streamed, optimizer, [step])
        loaded.append(handle.stats.loaded_bytes)
        assert handle.stats.peak_bytes <= budget
    equal(values_of(streamed), train(resident, torch.optim.SGD(resident.parameters(), 0.1), range(4)))
    assert loaded[2] < loaded[1] < min(loaded[0], loaded[3])
    with pytest.raises(ValueError, match="cannot fall below"):
        handle.set_budget(first - 1)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_resuming_equals_going_on_and_the_checkpoint_is_untouched(make_model, tmp_path, device, smallest, same, stored):
    make_model(**WIDE, tie_word_embeddings=True).to(stored).save_pretrained(folder := tmp_path / "model")
    digest = hashlib.sha256((folder / "model.safetensors").read_bytes()).digest()

    def start():
        options = {"trainable": True, "device": device, "dtype": torch.float32}
        model = load_streamed(folder, budget=smallest(load_streamed, folder, **options) + 100_000, **options)
        return model, OffloadedOptimizer(torch.optim.AdamW(groups_of(model), 1e-2))

    model, optimizer = start()
    saved = train(model, optimizer, range(2), clip=1)
    save_state({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, tmp_path / "state.pt")
    model.save_pretrained(tmp_path / "trained")
    expected = train(model, optimizer, range(2, 4), clip=1)
    same(values_of(type(model).from_pretrained(tmp_path / "trained").to(device)), saved)

    for model, optimizer in (start(), (model, optimizer)):  # noqa: B020
        state = load_state(tmp_path / "state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        same(train(model, optimizer, range(state["step"], 4), clip=1), expected)
    assert hashlib.sha256((folder / "model.safetensors").read_bytes()).digest() == digest


def test_state_moves_between_plain_and_offloaded_optimizers(pair, tmp_path, equal):
    resident, streamed = pair()
    never_moved = copy.deepcopy(resident)
    expected = train(never_moved, torch.optim.AdamW(never_moved.parameters(), 1e-2))
    train(streamed, inner := torch.optim.AdamW(streamed.parameters(), 1e-2), [0])
    train(streamed, optimizer := OffloadedOptimizer(inner), [1])
    assert not inner.state
    save_state([streamed.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
    weights, state = torch.load(tmp_path / "state.pt", weights_only=True)
    resident.load_state_dict(weights)
    (plain := torch.optim.AdamW(resident.parameters())).load_state_dict(state)
    equal(train(resident, plain, [2]), expected)


def test_state_that_does_not_match_changes_nothing(same):
    optimizers = [OffloadedOptimizer(torch.optim.Adam([nn.Parameter(torch.ones(size))], lr=size)) for size in (3, 4)]
    for optimizer in optimizers:
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    with pytest.raises(ValueError, match=r"shape \[4\], but its saved exp_avg has \[3\]"):
        optimizer.load_state_dict(optimizers[0].state_dict())
    assert optimizer.param_groups[0]["lr"] == 4
    same(optimizer.state[weight]["exp_avg"].clone(), torch.full((4,), 1 - 0.9))


def test_a_group_can_be_added_and_a_closure_is_run(same):
    results = []
    for wrap in (lambda optimizer: optimizer, OffloadedOptimizer):
        first, second = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2))
        optimizer = wrap(torch.optim.SGD([first], 0.1))
        optimizer.add_param_group({"params": [second], "momentum": 0.5, "lr": 0.2})
        results.append([optimizer.step(lambda: (first.sum() * second.sum()).backward() or 7) for _ in range(2)])  # noqa: B023
        results[-1] += [first, second]
    same(results[1], results[0])


def test_refusals():
    weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(TypeError, match=r"wraps torch's AdamW, SGD.*not Adafactor"):
        OffloadedOptimizer(torch.optim.Adafactor([weight]))
    with pytest.raises(ValueError, match="not capturable"):
        OffloadedOptimizer(torch.optim.Adam([weight], capturable=True))
    with pytest.raises(ValueError, match="needs `trainable=True`"):
        stream_weights(nn.Linear(2, 2), budget=100, autocast_dtype=torch.bfloat16)
    weight.grad = torch.eye(4).to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        OffloadedOptimizer(torch.optim.SGD([weight])).step()


def test_too_little_disk_is_refused_at_the_start(make_model, monkeypatch, tmp_path):
    model, usage = make_model(**WIDE), shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1_000_000))
    with pytest.raises(OSError, match=r"weights and the gradients need .* GiB of disk") as refusal:
        stream_weights(model, budget="300KiB", trainable=True, offload_dir=tmp_path)
    assert refusal.value.errno == errno.ENOSPC
    assert not any(map(is_streamed, model.parameters()))
    with pytest.raises(OSError, match=r"optimizer's states need .* GiB of disk"):
        OffloadedOptimizer(torch.optim.AdamW(model.parameters()), offload_dir=tmp_path)
    OffloadedOptimizer(torch.optim.SGD(model.parameters()), offload_dir=tmp_path)  # It has no state.


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("is_host_short", [False, True])
def test_a_gpu_holds_only_the_budget_and_a_few_gradients(monkeypatch, caplog, is_host_short):
    monkeypatch.setattr(stores, "available_host_memory", lambda: 2**20 if is_host_short else 2**40)
    model, inputs = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(24))), torch.randn(2, 512).cuda()
    (torch.ones(2, 2, device="cuda", requires_grad=True) @ inputs[:, :2]).sum().backward()  # cuBLAS takes workspaces.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    stream_weights(model, budget="4MiB", device="cuda", trainable=True)
    optimizer = OffloadedOptimizer(torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        model(inputs).sum().backward()
        model(inputs).sum().backward()
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.cuda.max_memory_allocated() - before < 8 * 2**20  # A resident run has 96 MiB.
    assert ("go to disk" in caplog.text) == is_host_short


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_last_gradient_has_left_the_gpu_when_backward_returns(monkeypatch):
    add_piece, set_result, added = Gradient._add_piece, Future.set_result, []

    def add_slowly(gradient, is_zero, deferred, first, piece):
        time.sleep(0.3 * (first == 0))
        add_piece(gradient, is_zero, deferred, first, piece)
        added.append(len(piece))

    def finish_slowly(future, result):  # A pool's thread holds a job's arguments after it has woken the waiter.
        set_result(future, result)
        time.sleep(0.3)

    monkeypatch.setattr(Gradient, "_add_piece", add_slowly)
    monkeypatch.setattr(Future, "set_result", finish_slowly)
    model, tokens = nn.Sequential(nn.Embedding(2048, 512)), torch.arange(4).cuda()
    stream_weights(model, budget="4MiB", device="cuda", trainable=True)
    for passes in (1, 2):  # The second adds to the gradient of the first.
        loss = model(tokens).sum()
        before = torch.cuda.memory_allocated()
        loss.backward()
        assert sum(added) == passes * 2048 * 512
        assert torch.cuda.memory_allocated() - before < 2**20  # The gradient has 4 MiB.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_saving_and_resuming_stay_small(tmp_path):
    script = """
        import re, sys, torch
        from elbowroom.offload_weights import *

        def status(name):
            return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

        def run(layers):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
            stream_weights(model, budget="8MiB", trainable=True)
            open("/proc/self/clear_refs", "w").write("5")
            before = status("VmRSS")
            optimizer = OffloadedOptimizer(torch.optim.AdamW(model.parameters()))
            for _ in range(2):
                for _ in range(2):
                    model(torch.randn(2, 1024)).sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
            save_state([model.state_dict(), optimizer.state_dict()], sys.argv[1])
            weights, state = load_state(sys.argv[1])
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
            return status("VmHWM") - before

        run(1)
        print(run(40))
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script), tmp_path / "state.pt"], text=True)
    assert float(output) < 120  # The weights have 160 MiB, and 640 MiB with their gradients and state.


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_streamed_copy_stays_as_the_model_was_and_holds_little(pair, same, is_streamed):
    resident, streamed = pair()
    model, expected = streamed if is_streamed else resident, loss_of(resident, 0).detach()
    reference = streamed_copy(model)
    loss_of(model, 1).backward()
    OffloadedOptimizer(torch.optim.SGD(model.parameters(), lr=1)).step()
    assert loss_of(model, 0) != expected
    same(loss_of(reference, 0), expected)
    assert not any(weight.requires_grad for weight in reference.parameters())
    assert streaming_handle(reference).stats.resident_bytes < sum(weight.nbytes for weight in model.parameters()) / 2


def test_a_kill_while_saving_leaves_a_whole_file(tmp_path):
    script = """
        import itertools, sys, torch
        from elbowroom.offload_weights import save_state

        for step in itertools.count():
            save_state([torch.full((2**18,), step) for _ in range(8)], sys.argv[1])
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script), path := tmp_path / "state.pt"]) as saver:
        try:
            while saver.poll() is None and not (path.exists() and len(os.listdir(tmp_path)) > 1):  # noqa: PTH208
                time.sleep(0.001)
        finally:
            saver.kill()
    assert saver.returncode == -signal.SIGKILL
    assert len(torch.stack(torch.load(path, weights_only=True)).unique()) == 1


@pytest.mark.parametrize("save", [save_state, torch.save])
def test_saved_state_reads_back(tmp_path, same, save):
    base = torch.randn(300, 200)
    state = {
        "views": [base, base.t(), base[5:, 3:], base[7, 1]],
        "more": (base.bfloat16(), base > 0, base[:0].clone(), 3.5),
    }
    save(state, tmp_path / "state.pt")
    loaded = load_state(tmp_path / "state.pt")
    assert is_streamed(loaded["views"][0])
    save_state(loaded, tmp_path / "state.pt")  # The file is replaced while it is read.
    same(torch.load(tmp_path / "state.pt", weights_only=True), state)


def test_frozen_weights_that_are_cast_as_they_stream_are_saved(make_model, tmp_path, same):
    (resident := make_model(**WIDE).bfloat16()).save_pretrained(tmp_path)
    save_state(load_streamed(tmp_path, budget="300KiB", dtype=torch.float32).state_dict(), tmp_path / "state.pt")
    same(torch.load(tmp_path / "state.pt", weights_only=True), resident.float().state_dict())


def test_bad_state_files_are_named(tmp_path):
    torch.save({"path": Path("x"), "model": nn.Linear(2, 2)}, tmp_path / "objects.pt")
    torch.save(torch.ones(10_000), tmp_path / "whole.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:20_000])
    (tmp_path / "empty.pt").touch()
    for name, cause in {"objects": "more than tensors", "cut": "is damaged", "empty": "not written by"}.items():
        with pytest.raises(ValueError, match=f"{name}.pt .*{cause}"):
            load_state(tmp_path / f"{name}.pt")


def test_with_no_budget_a_large_head_is_not_held_until_there_is_room(make_model, device, same):
    resident = make_model("llama", **WIDE | {"vocab_size": 4096}).to(device).requires_grad_(False)
    handle = stream_weights(streamed := copy.deepcopy(resident), budget=None)
    head = resident.get_output_embeddings().weight.nbytes
    same(loss_of(streamed, 0), loss_of(resident, 0))
    assert handle.stats.peak_bytes < head
    handle.set_budget("1GiB")
    for _ in range(2):
        handle.stats.reset()
        same(loss_of(streamed, 0), loss_of(resident, 0))
    assert handle.stats.loaded_bytes < head / 10


def test_saving_holds_no_copy_of_the_experts_and_replaces_an_earlier_single_file(make_model, tmp_path, same):
    transformers = pytest.importorskip("transformers")
    make_model("mixtral", **WIDE).save_pretrained(tmp_path)
    model = load_streamed(tmp_path, budget=None, trainable=True)
    loss_of(model, 0).backward()
    OffloadedOptimizer(torch.optim.SGD(model.parameters(), lr=1)).step()
    plain_bytes, save_file = [], transformers.modeling_utils.safe_save_file

    def noting(tensors, *arguments, **options):
        plain_bytes.extend(t.nbytes for name, t in tensors.items() if ".experts." in name and type(t) is torch.Tensor)
        save_file(tensors, *arguments, **options)

    with streaming_handle(model).saving(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.modeling_utils, "safe_save_file", noting)
        model.save_pretrained(tmp_path, max_shard_size="500KB")
    assert (plain_bytes, "save_pretrained" in vars(model)) == ([], False)
    same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), copy.deepcopy(model).state_dict())
