"""`find_executable_batch_size` and `find_max_batch_size`."""

import functools
import gc
import inspect
import math
import random
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from elbowroom.memory_utils import MicroBatcher, find_executable_batch_size, find_max_batch_size


class Limited:
    def __init__(self, limit):
        self.limit, self.sizes = limit, []

    def __call__(self, size, *others):
        self.sizes.append(size)
        if size > self.limit:
            raise RuntimeError("CUDA out of memory.")
        return (size, *others)


def test_the_sizes_are_accelerates_and_the_last_is_remembered(quick, caplog):
    function = find_executable_batch_size(limited := Limited(16))
    assert function("a") == function("a") == (15, "a")
    assert limited.sizes == [128, 115, 103, 92, 82, 73, 65, 58, 52, 46, 41, 36, 32, 28, 25, 22, 19, 17, 15, 15]
    assert len(caplog.records) == 18
    assert "batch size of 128. Trying 115" in caplog.text


def test_zero_and_the_floor(quick):
    function = find_executable_batch_size(limited := Limited(0), 4)
    with pytest.raises(RuntimeError, match=r"^No executable batch size found, reached zero\.$") as failure:
        function()
    assert str(failure.value.__cause__) == "CUDA out of memory."
    limited.limit = 3
    assert (function(), limited.sizes) == ((3,), [4, 3, 2, 1, 4, 3])
    with pytest.raises(RuntimeError, match="reached zero"):
        find_executable_batch_size(limited, 0)()
    with pytest.raises(RuntimeError, match="floor of 25"):
        find_executable_batch_size(limited := Limited(9), 30, min_batch_size=25)()
    assert limited.sizes == [30, 27, 25]


def test_reducers(quick):
    sizes = iter([20, 5])
    assert find_executable_batch_size(Limited(9), 64, lambda: next(sizes))() == (5,)
    assert find_executable_batch_size(Limited(9), 64, lambda size: size // 2)() == (8,)
    with pytest.raises(ValueError, match="gave 64 after 64 failed"):
        find_executable_batch_size(Limited(9), 64, lambda: 64)()


def test_other_errors_pass_even_while_an_oom_error_is_being_handled():
    error, sizes = KeyError("mine"), []

    @find_executable_batch_size
    def fail(size):
        sizes.append(size)
        raise error

    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(KeyError) as caught:
            fail()
    assert (caught.value, sizes) == (error, [128])


def test_a_batch_size_from_the_caller_is_refused():
    @find_executable_batch_size(starting_batch_size=8)
    def f(batch_size: int, arg1: str, arg2) -> int:
        """Docstring."""
        return batch_size

    for call in (lambda: f(128, "hello", "world"), lambda: f(batch_size=1, arg1="hello", arg2="world")):
        with pytest.raises(TypeError, match=r"^Batch size was passed into `f`.*`f\(arg1='hello', arg2='world'\)`"):
            call()
    assert (f("a", arg2="b"), f.__name__, f.__doc__) == (8, "f", "Docstring.")
    assert str(inspect.signature(f)) == "(arg1: str, arg2) -> int"


def test_methods_partials_and_star_arguments(quick):
    class Job(Limited):
        @find_executable_batch_size(starting_batch_size=8)
        def run(self, size, name):
            return self(size, name)

        @find_executable_batch_size
        @classmethod
        def of_class(cls, size):
            return cls, size

    assert [Job(3).run("a"), Job(9).run(name="b"), Job.of_class()] == [(3, "a"), (8, "b"), (Job, 128)]
    assert find_executable_batch_size(Job(5).__call__, 6)(1, 2) == (5, 1, 2)
    assert find_executable_batch_size(lambda *args: args)(1, 2) == (128, 1, 2)
    assert find_executable_batch_size(functools.partial(lambda a, size, b: (a, size, b), 0, b=1))() == (0, 128, 1)


@pytest.mark.parametrize(
    "options", [{"starting_batch_size": -1}, {"starting_batch_size": 2.5}, {"min_batch_size": 129}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        find_executable_batch_size(**options)


@pytest.mark.parametrize("search", [lambda probe: find_executable_batch_size(probe, 3)(), find_max_batch_size])
def test_a_failed_attempt_is_freed_before_the_next(search):
    watched = []

    def probe(size):
        assert not any(reference() is not None for reference in watched)
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        watched.append(weakref.ref(cycle[0]))
        if size > 1:
            raise torch.OutOfMemoryError(cycle)

    gc.disable()
    try:
        search(probe)
    finally:
        gc.enable()
    assert len(watched) >= 3


@pytest.mark.parametrize("earlier", [None, 5.0])
@pytest.mark.parametrize("way", ["argument", "closure", "attribute"])
def test_the_gradients_of_a_failed_attempt_do_not_count(quick, way, earlier):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].bias.grad = earlier and torch.tensor([earlier])

    def step(size, layers):
        hidden = layers[0](torch.ones(size, 1))
        hidden.register_hook(lambda _: Limited(2)(size) and None)
        layers[1](hidden).sum().backward()

    class Job:
        def run(self, size):
            step(size, self.model)

    (job := Job()).model = model
    function = {"argument": step, "closure": lambda size: step(size, model), "attribute": job.run}[way]
    arguments = [model] if way == "argument" else []
    find_executable_batch_size(function, 5)(*arguments)
    assert model[1].bias.grad == 2 + (earlier or 0)
    assert find_max_batch_size(lambda size: step(size, model)) == 2
    assert model[1].bias.grad == 2 + (earlier or 0)


def test_an_earlier_gradient_outlasts_a_failed_attempt_of_a_micro_batcher(quick):
    model = nn.Linear(1, 1)
    model.bias.grad = torch.tensor([100.0])

    def step(size, held):
        MicroBatcher(held["model"]).backward(torch.ones(2), lambda _: held["model"].bias)
        Limited(1)(size)

    find_executable_batch_size(step, 3)(OrderedDict(model=model))
    assert model.bias.grad == 101


@pytest.mark.parametrize("fused", [False, True])
def test_an_earlier_gradient_that_a_step_has_used_does_not_come_back(quick, fused):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], 1.0, fused=fused)

    def train(size):
        (weight * 10).backward()
        optimizer.step()
        optimizer.zero_grad()
        Limited(1)(size)

    find_executable_batch_size(train, 2)()
    assert weight == -21


def test_the_search_is_exact_and_short(quick):
    assert find_max_batch_size(limited := Limited(16)) == 16
    assert len(limited.sizes) <= 9
    rng = random.Random(0)
    for _ in range(100):
        limit, start, most = (rng.randint(1, 2 ** rng.randint(1, 12)) for _ in range(3))
        assert find_max_batch_size(limited := Limited(limit), start, max_batch_size=most) == min(limit, most)
        assert len(set(limited.sizes)) == len(limited.sizes) <= 2 * math.log2(max(limit, start)) + 2
    assert find_max_batch_size(lambda size: torch.tensor(size) <= 100, margin=0.29) == 71
    with pytest.raises(RuntimeError, match="reached zero") as failure:
        find_max_batch_size(Limited(0))
    assert "CUDA" in str(failure.value.__cause__)


def test_real_failures(device, room):
    def probe(size):
        return torch.ones(size, 2**25, dtype=torch.uint8, device=device).shape[0]

    with room(176):
        assert find_max_batch_size(probe, 8) == find_executable_batch_size(probe, 8)() == 5
