"""What the benchmarks share: timing rivals in turns, and the usual way of using an FP8 weight."""

import platform
import statistics
import time

import torch


def add_common_options(parser):
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=9)


def median_seconds(rivals, options, graphs=False):
    """Rivals take turns, so a slow spell of the machine falls on all. `graphs` takes Python out of a GPU's time."""
    on_gpu = options.device == "cuda"
    for function in rivals.values():
        function()
    if on_gpu and graphs:
        rivals = {name: _as_graph(function) for name, function in rivals.items()}
    times = {name: [] for name in rivals}
    for _ in range(options.rounds):
        for name, function in rivals.items():
            times[name].append(_gpu_seconds(function) if on_gpu else _cpu_seconds(function))
    return {name: statistics.median(values) for name, values in times.items()}


def dequantize_in_torch(codes, scales, dtype):
    """axolotl's way: cast the whole weight, then multiply it by scales that are broadcast over even blocks."""
    by_block = codes.to(dtype).view(scales.shape[0], -1, scales.shape[1], codes.shape[1] // scales.shape[1])
    return (by_block * scales.to(dtype)[:, None, :, None]).view(codes.shape)


def describe_machine(options):
    if options.device == "cuda":
        return f"{torch.cuda.get_device_name()}; torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({instructions}), {torch.get_num_threads()} threads; torch {torch.__version__}"


def _cpu_seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def _gpu_seconds(function, repeats=10):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    function()  # so that the GPU is busy when the clock starts
    start.record()
    for _ in range(repeats):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def _as_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay
