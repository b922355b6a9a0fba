"""The simulated device itself. Tests that are not marked `simulated` run on a card too, and check the model there."""

import ctypes
import gc
import os
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import simulated_cuda

MIB = 2**20
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
simulated = pytest.mark.skipif(not simulated_cuda.is_active(), reason="needs the simulated device")


def in_new_process(code, **settings):
    environment = simulated_cuda.environment(**settings)
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def captured(work, **options):
    work()  # A card loads kernels and makes workspaces at their first use.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


@pytest.fixture
def fresh_stream():
    """A stream with no cached blocks, since each has its own."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        yield


@pytest.fixture
def restores_stream():
    """A capture that fails leaves its stream as the current one."""
    yield
    torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.mark.parametrize(
    "fault",
    [
        lambda gpu, host: gpu + host,
        lambda gpu, host: gpu @ host,
        lambda gpu, host: torch.cat([gpu, host]),
        lambda gpu, host: gpu.gather(0, host.long()),
        lambda gpu, host: host[gpu.long()],
        lambda gpu, host: host.sum().add_(gpu.sum()),
        lambda gpu, host: F.scaled_dot_product_attention(*[gpu[None, None]] * 3, attn_mask=host),
        lambda gpu, host: gpu.normal_(generator=torch.Generator()),
    ],
)
def test_a_tensor_on_the_wrong_device_fails(fault):
    with pytest.raises(RuntimeError, match="device"):
        fault(torch.zeros(8, 8, device="cuda"), torch.zeros(8, 8))


def test_host_scalars_and_indices_are_allowed():
    values = torch.arange(4.0, device="cuda")
    assert (values * torch.tensor(2.0))[torch.tensor([3, 1])].tolist() == [6, 2]


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients_are_the_cpus_for_any_strides(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    whole = torch.randn([rng.randint(2, 9) for _ in range(3)], generator=generator, dtype=torch.float64)
    order, step = rng.sample(range(3), 3), rng.randint(1, 2)

    def run(device):
        leaf = whole.to(device, copy=True).requires_grad_()
        x = leaf.permute(order)[1:, ::step]
        y = (x @ x.mT).softmax(-1).sort(1).values.cumsum(-1)
        y[0].mul_(3)
        y.square().sum().backward()
        return y, leaf.grad, torch.add(y.detach(), 1, out=y.new_empty(0))

    torch.testing.assert_close(run("cuda"), run("cpu"), check_device=False)


def test_autocast_and_backward_are_cudas():
    threads, weight = [], torch.ones(2, 2, device="cuda", requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    with torch.autocast("cuda", torch.bfloat16):
        product = weight @ weight
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)
    product.sum().backward()
    assert threads != [threading.get_ident()]


def test_the_device_has_a_generator_of_its_own():
    torch.manual_seed(0)
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(torch.ones(99, device="cuda"))
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(F.dropout(torch.ones(99, device="cuda")), first)
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(F.dropout(torch.ones(99, device="cuda")), first)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_the_allocator_rounds_and_caches(fresh_stream, size, allocated, reserved):
    def held():
        return torch.tensor([torch.cuda.memory_allocated(), torch.cuda.memory_reserved()])

    before, tensor = held(), torch.empty(size, dtype=torch.uint8, device="cuda")
    assert (held() - before).tolist() == [allocated, reserved]
    del tensor
    assert (held() - before).tolist() == [0, reserved]
    torch.cuda.empty_cache()
    assert (held() - before).tolist() == [0, 0]


def test_a_split_segment_cannot_be_given_back_and_counts_against_a_limit(fresh_stream):
    torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    small = torch.empty(2 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 50 * MIB) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(120 * MIB, dtype=torch.uint8, device="cuda")
        del small
        torch.empty(120 * MIB, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@simulated
def test_cublas_takes_a_workspace_for_each_thread_and_stream(fresh_stream):
    x = torch.ones(2, 2, device="cuda")
    before = torch.cuda.memory_allocated()
    x @ x, x @ x
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (x @ x).shape).result()
    assert torch.cuda.memory_allocated() - before == 64 * MIB


WAITS = {
    "item": lambda x: x.sum().item(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.tensor([1.0], device=x.device),
    "nonzero": lambda x: x.nonzero(),
    "a mask": lambda x: x[x > 0],
    "host indices": lambda x: x[[0, 1]],
    "the stream": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("wait", WAITS)
def test_host_waits_are_those_of_torchs_debug_mode(wait):
    x = torch.ones(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        (x * 2).masked_fill(x > 0, 1).to("cpu", non_blocking=True)
        with pytest.raises(RuntimeError, match="synchronizing"):
            WAITS[wait](x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@simulated
def test_kernels_and_waits_are_counted_and_views_are_not():
    x = torch.ones(4, 4, device="cuda")
    with simulated_cuda.counting() as counts:
        (x.t()[1:] @ x).view(-1).sum().item()
    assert counts.kernel == {"mm": 1, "sum": 1, "_local_scalar_dense": 1}
    assert counts.wait == {"_local_scalar_dense": 1}


def test_capture_computes_nothing_and_replay_uses_its_addresses_and_scalars():
    x, total, calls = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda"), []

    def step():
        calls.append(True)
        total.add_(x * len(calls))
        return total.cumsum(0)

    graph, result = captured(step)
    assert total.tolist() == [1, 1, 1]  # That is the first, uncaptured call.
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert (len(calls), total.tolist(), result.tolist()) == (2, [23, 23, 23], [23, 46, 69])


def test_a_replay_does_not_see_a_tensor_that_took_the_captured_ones_name():
    inputs = [torch.ones(2, device="cuda")]
    graph, result = captured(lambda: inputs[-1] * 2)
    inputs.append(torch.zeros(2, device="cuda"))
    graph.replay()
    assert result.tolist() == [2, 2]


def test_replays_draw_new_numbers():
    graph, noise = captured(lambda: torch.rand(9, device="cuda"))
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert not torch.equal(noise, first)


def test_a_graphs_pool_is_kept_from_other_work_until_the_graph_goes():
    x = torch.ones(4 * MIB, device="cuda")
    graph, result = captured(lambda: (x * 2).sum())
    torch.cuda.empty_cache()
    reserved, other = torch.cuda.memory_reserved(), torch.zeros_like(x)
    graph.replay()
    assert (result.item(), other.any().item()) == (8 * MIB, False)
    del graph, result, other
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - x.nbytes


def test_backward_and_a_forked_stream_are_captured():
    weight, side = torch.ones(2, device="cuda", requires_grad=True), torch.cuda.Stream()

    def step():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            cubed = weight**3
        torch.cuda.current_stream().wait_stream(side)
        return torch.autograd.grad(cubed.sum(), weight)[0]

    graph, gradient = captured(step)
    weight.data.fill_(2)
    graph.replay()
    assert gradient.tolist() == [12, 12]


# A card may be left unusable by the faults below, so they are planted on the simulated device alone.
@simulated
@pytest.mark.parametrize("wait", [*WAITS, "the device"])
def test_a_wait_during_capture_fails_and_spoils_the_graph(restores_stream, wait):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        torch.cuda.graph(graph),
        pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
    ):
        WAITS.get(wait, lambda _: torch.cuda.synchronize())(x)
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


@simulated
def test_another_thread_may_wait_only_during_a_thread_local_capture(restores_stream):
    x = torch.ones(1, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        captured(lambda: x * pool.submit(x.item).result(), capture_error_mode="thread_local")
        with pytest.raises(RuntimeError, match="capture"):
            captured(lambda: x * pool.submit(x.item).result())


@simulated
def test_a_stale_address_fails():
    inputs = [torch.ones(2, device="cuda")]
    graph, _ = captured(lambda: inputs[0] * 2)
    storage = weakref.ref(inputs[0].untyped_storage())
    inputs[0] = inputs[0] + 1
    assert storage() is None
    with pytest.raises(RuntimeError, match="stale address: its `mul`"):
        graph.replay()


@simulated
def test_a_replay_is_one_launch_and_calls_no_python():
    x, called = torch.ones(2, 2, device="cuda"), set()
    graph, _ = captured(lambda: F.scaled_dot_product_attention(*[(x @ x)[None, None]] * 3).softmax(-1))
    with simulated_cuda.counting() as counts:
        sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename).name))
        graph.replay()
        sys.setprofile(None)
    assert counts.kernel == {"graph": 1}
    assert called <= {"graphs.py", "native.py", Path(__file__).name}


@pytest.fixture
def scale_kernel():
    triton = pytest.importorskip("triton")
    globals()["tl"] = triton.language  # A kernel finds its names in its module.

    @triton.jit
    def scale(source, target, factor):
        places = tl.arange(0, 4)  # noqa: F821
        values = tl.load(source + places)  # noqa: F821
        tl.store(target + places, (values + values).to(tl.float32) * factor)  # noqa: F821

    return scale[(1,)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_kernels_run_and_are_captured_in_order(scale_kernel, dtype):
    x, out = torch.tensor([1, -1.5, 3, 77], dtype=dtype, device="cuda"), torch.zeros(4, dtype=dtype, device="cuda")

    def step():
        scale_kernel(x + 1, out, 1.3)
        return out.neg()

    graph, result = captured(step)
    x.mul_(2)
    graph.replay()
    assert torch.equal(result, ((x + 1).float() * 2 * -1.3).to(dtype))
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        scale_kernel(x.cpu(), out, 1.0)


@simulated
def test_a_triton_kernels_stale_address_fails(scale_kernel):
    tensors = [torch.ones(4, device="cuda") for _ in range(2)]
    graph, _ = captured(lambda: scale_kernel(*tensors, 1.0))
    tensors.pop()
    with pytest.raises(RuntimeError, match="stale address: its `scale`"):
        graph.replay()


@simulated
def test_our_fp8_launchers_reach_their_triton_kernels():
    from elbowroom.fp8_kernels import dequantize_fp8, quantize_fp8

    weight = torch.randn(32, 256)
    with simulated_cuda.counting() as counts:
        got = dequantize_fp8(*quantize_fp8(weight.cuda()))
    assert {"triton.run_maxima", "triton.quantize", "triton.dequantize"} <= counts.kernel.keys()
    assert torch.equal(got.cpu(), dequantize_fp8(*quantize_fp8(weight)))


@pytest.mark.parametrize(
    ("dtype", "width", "key_heads", "has_mask", "usable"),
    [
        (torch.bfloat16, 64, 2, False, [True, False]),
        (torch.bfloat16, 64, 4, True, [False, True]),
        (torch.bfloat16, 512, 4, False, [False, True]),
        (torch.bfloat16, 512, 2, False, [False, False]),
        (torch.float32, 64, 2, False, [False, False]),
    ],
)
def test_which_fused_attention_kernels_take_a_call(dtype, width, key_heads, has_mask, usable):
    query, key = (torch.zeros(1, heads, 8, width, dtype=dtype, device="cuda") for heads in (4, key_heads))
    mask, rules = query.new_zeros(8, 8) if has_mask else None, torch.backends.cuda
    call = rules.SDPAParams(query, key, key, mask, 0.0, False, key_heads < 4)
    assert [rules.can_use_flash_attention(call), rules.can_use_efficient_attention(call)] == usable


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_lower_right_attention_has_the_right_values(dtype):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, 2, length, 16, device="cuda").to(dtype) for length in (3, 7, 7))
    got = F.scaled_dot_product_attention(query, key, value, causal_lower_right(3, 7))
    with sdpa_kernel(SDPBackend.MATH):
        seen = torch.ones(3, 7, dtype=torch.bool, device="cuda").tril(4)
        torch.testing.assert_close(got, F.scaled_dot_product_attention(query, key, value, seen), atol=0.02, rtol=0.02)


@simulated
def test_host_code_that_follows_a_device_pointer_crashes():
    x = torch.ones(1, device="cuda")
    if not (child := os.fork()):
        try:
            ctypes.CDLL(None).signal(11, 0)  # This takes pytest's report of the crash away.
            ctypes.string_at(x.data_ptr(), 4)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -11


@simulated
def test_shapes_only_mode_keeps_the_same_books_and_holds_no_memory():
    code = """
import time, torch
layer = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 8)).cuda()
optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
layer(torch.ones(600, 1024, device="cuda")).log_softmax(1).sum().backward()
time.sleep(0.5)  # The process aborts if autograd's thread is still freeing tensors when Python exits.
optimizer.step()
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), torch.arange(9, device="cuda").sum().item())
"""
    huge = """
x = torch.ones(2**16, 2**16, device="cuda")
assert (x @ x).sum().item() == 0 and torch.cuda.max_memory_allocated() > 32 * 2**30
assert int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) < 2**20
"""
    computed, skipped = in_new_process(code), in_new_process(code + huge, shapes_only=True)
    assert not skipped.returncode, skipped.stderr
    assert computed.stdout == skipped.stdout
    assert computed.stdout.split()[-1] == "36"


@simulated
def test_a_second_device_is_another_device_and_hidden_packages_are_absent():
    code = """
import importlib.util, torch, simulated_cuda
torch.cuda.set_device(1)
x = torch.ones(2, device="cuda")
print(x.device, simulated_cuda.open_contexts(), importlib.util.find_spec("peft"))
x + torch.ones(2, device="cuda:0")
"""
    done = in_new_process(code, devices=2, hidden=["peft"])
    assert done.stdout == "cuda:1 [1] None\n"
    assert "found cuda:1 and cuda:0" in done.stderr


def test_an_rms_norm_gives_the_cpus_values_and_gradients():
    x, weight = torch.randn(3, 2, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    results = []
    for device in ("cpu", "cuda"):
        output = torch.nn.functional.rms_norm(x.to(device), [8], weight.to(device), 0.1).cpu()
        results.append((output, *torch.autograd.grad(output.sin().sum(), (x, weight))))
    torch.testing.assert_close(*results)
