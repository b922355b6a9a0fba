"""Find a batch size that fits in memory, by retrying after OOM errors or by binary search."""

import contextlib
import functools
import inspect
import logging
import reprlib
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from torch.utils.weak import WeakIdKeyDictionary

from .oom import clear_traceback_locals, is_oom
from .release import clear_device_cache
from .rollback import GradientRollback
from .sizes import check_integer

logger = logging.getLogger("elbowroom.memory_utils")

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")
_Reducer = Callable[[], int] | Callable[[int], int]


class _Decorator(Protocol):
    """The type of `find_executable_batch_size(...)`, which removes the batch size from a function or method."""

    @overload
    def __call__(self, function: Callable[Concatenate[int, _P], _Result], /) -> Callable[_P, _Result]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[_Self, int, _P], _Result], /
    ) -> Callable[Concatenate[_Self, _P], _Result]: ...


@overload
def find_executable_batch_size(
    function: None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: _Reducer | None = None,
    *,
    min_batch_size: int = 1,
) -> _Decorator: ...
@overload
def find_executable_batch_size(
    function: Callable[Concatenate[int, _P], _Result],
    starting_batch_size: int = 128,
    reduce_batch_size_fn: _Reducer | None = None,
    *,
    min_batch_size: int = 1,
) -> Callable[_P, _Result]: ...
@overload
def find_executable_batch_size(
    function: Callable[Concatenate[_Self, int, _P], _Result],
    starting_batch_size: int = 128,
    reduce_batch_size_fn: _Reducer | None = None,
    *,
    min_batch_size: int = 1,
) -> Callable[Concatenate[_Self, _P], _Result]: ...
def find_executable_batch_size(
    function: Any = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: _Reducer | None = None,
    *,
    min_batch_size: int = 1,
) -> Any:
    """Decorate a function so that it is retried with a smaller batch size whenever it runs out of memory.

    The gradients of a failed attempt are rolled back. A later call starts from the size that last succeeded.

    Args:
        function: The function to decorate. Its first parameter, after `self` or `cls`, receives the batch size.
        starting_batch_size: The first size to try.
        reduce_batch_size_fn: Returns the next, smaller size. It takes no argument, or the size that failed. By
            default the size shrinks by 10%.
        min_batch_size: The smallest size to try.

    Returns:
        The function without its batch size parameter, or a decorator if `function` is None. Calling the decorated
        function raises RuntimeError if no size fits, and TypeError if the caller passes a batch size too.

    Raises:
        TypeError: If `function` or `reduce_batch_size_fn` is not callable, or `function` is a generator or async.
        ValueError: If a size is not a valid integer, or `starting_batch_size` is below `min_batch_size`.
    """
    start = check_integer("starting_batch_size", starting_batch_size, 0)
    floor = check_integer("min_batch_size", min_batch_size, 1)
    if 0 < start < floor:
        raise ValueError(f"`starting_batch_size` is {start}, which is below the `min_batch_size` of {floor}.")
    reduce = _reducer(reduce_batch_size_fn)

    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        return _with_retries(function, start, reduce, floor)

    return decorate if function is None else decorate(function)


def find_max_batch_size(
    probe: Callable[[int], object], starting_batch_size: int = 128, *, max_batch_size: int = 65536, margin: float = 0.0
) -> int:
    """Find the largest batch size that fits in memory, by doubling until a size fails and then bisecting.

    The gradients of every probe are rolled back. On a CPU, call this inside a `memory_budget`, or the operating system
    may kill the process before an allocation fails.

    Args:
        probe: Runs a step at the reduce_fn batch size. A size fails if `probe` runs out of memory or returns False.
        starting_batch_size: The first size to try.
        max_batch_size: The largest size to try.
        margin: The fraction to take off the result for safety, from 0 up to but excluding 1.

    Returns:
        The largest size that fits, less the margin, and at least 1.

    Raises:
        RuntimeError: If a batch size of 1 does not fit.
        ValueError: If a size is not a positive integer, or `margin` is out of range.
    """
    limit = check_integer("max_batch_size", max_batch_size, 1)
    size = min(check_integer("starting_batch_size", starting_batch_size, 1), limit)
    if not 0 <= margin < 1:
        raise ValueError(f"`margin` must be at least 0 and less than 1, not {margin!r}.")
    fits, fails = 0, limit + 1
    while fails - fits > 1:
        if _fits(probe, size):
            fits = size
        else:
            fails = size
        logger.info("A batch size of %d %s.", size, "fits" if fits == size else "does not fit")
        clear_device_cache(garbage_collection=True)  # No probe should depend on the one before it.
        size = min(2 * size, limit) if fails > limit else (fits + fails) // 2
    if not fits:
        raise _no_size_error(1)
    return max(int(round(fits * (1 - margin), 6)), 1)


def _fits(probe: Callable[[int], Any], size: int) -> bool:
    """Run `probe(size)`, roll back its gradients, and return whether the size fits."""
    outer_error = sys.exception()
    with GradientRollback([probe]) as rollback:
        try:
            result = probe(size)
            is_boolean = isinstance(result, bool) or str(getattr(result, "dtype", "")).endswith("bool")
            return bool(result) if is_boolean and getattr(result, "ndim", 0) == 0 else True
        except Exception as error:
            if not is_oom(error, outer_error):
                raise
            clear_traceback_locals(error, outer_error)
            if size == 1:
                raise _no_size_error(1) from error
            return False
        finally:
            rollback.undo()


def _with_retries(function: Any, start: int, reduce: Callable[[int], int], floor: int) -> Any:
    """Wrap `function` in the retry loop of `find_executable_batch_size`."""
    if not callable(function):
        raise TypeError(f"`function` must be callable, not {function!r}. Pass a size as `starting_batch_size=`.")
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    name = getattr(inner, "__name__", type(inner).__name__)
    if inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
        raise TypeError(f"`{name}` is a generator or async function, so its out-of-memory errors cannot be caught.")
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    is_method = bool(parameters) and parameters[0].name in ("self", "cls")
    position = int(is_method)  # The batch size goes at this position among the arguments.
    last_sizes = WeakIdKeyDictionary()  # A method remembers one size per object.

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _check_call(name, signature, position, args, kwargs)
        owner = args[0] if is_method and args and type(args[0]).__weakrefoffset__ else wrapper
        size, outer_error = last_sizes.get(owner, start), sys.exception()
        if not size:
            raise _no_size_error(1)
        while True:
            with GradientRollback([function, *args, *kwargs.values()]) as rollback:
                try:
                    result = function(*args[:position], size, *args[position:], **kwargs)
                except Exception as error:
                    if not is_oom(error, outer_error):
                        raise
                    clear_traceback_locals(error, outer_error)
                    rollback.undo()
                    if size <= floor or ((smaller := reduce(size)) == 0 and floor == 1):
                        raise _no_size_error(floor) from error
                else:
                    last_sizes[owner] = size
                    return result
            failed, size = size, max(smaller, floor)
            logger.warning("`%s` ran out of memory with a batch size of %d. Trying %d.", name, failed, size)
            clear_device_cache(garbage_collection=True)  # The exception, and all that it holds, is gone only now.

    functools.update_wrapper(wrapper, inner, updated=["__dict__"] if inspect.isroutine(inner) else [])
    wrapper.__name__ = name
    if position < len(parameters) and parameters[position].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[position]
    vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
    return wrapper


def _no_size_error(floor: int) -> RuntimeError:
    return RuntimeError(f"No executable batch size found, reached {'zero' if floor == 1 else f'the floor of {floor}'}.")


def _reducer(reduce_fn: Any) -> Callable[[int], int]:
    """Turn `reduce_batch_size_fn` into a checked function from the size that failed to the next size."""
    if reduce_fn is None:
        return lambda size: int(size * 0.9)
    if not callable(reduce_fn):
        raise TypeError(f"`reduce_batch_size_fn` must be callable, not {reduce_fn!r}.")
    takes_size = False
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        takes_size = not _binds(inspect.signature(reduce_fn), (), {})

    def reduce(size: int) -> int:
        smaller = check_integer("reduce_batch_size_fn()", reduce_fn(size) if takes_size else reduce_fn(), 0)
        if smaller >= size:
            raise ValueError(f"`reduce_batch_size_fn` gave {smaller} after {size} failed. It must shrink the size.")
        return smaller

    return reduce


def _binds(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _check_call(name: str, signature: inspect.Signature, position: int, args: tuple[Any, ...], kwargs: Any) -> None:
    """Raise a TypeError that shows the right call, if the caller has passed a batch size too."""
    if _binds(signature, (*args[:position], 1, *args[position:]), kwargs):
        return
    names = list(signature.parameters)[position:]
    if not names or not _binds(signature, args, kwargs):
        return  # The call itself will raise, unless an inner decorator supplies the missing arguments.
    shown: dict[str, Any] = {}
    for key, value in signature.bind(*args, **kwargs).arguments.items():
        if key in names[1:]:
            shown |= value if signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD else {key: value}
    arguments = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in shown.items())
    raise TypeError(
        f"Batch size was passed into `{name}` as the first argument when called. The decorator passes it, so call "
        f"`{name}({arguments})`."
    )
