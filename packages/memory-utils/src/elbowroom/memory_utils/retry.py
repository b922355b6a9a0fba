"""`find_executable_batch_size`."""

import contextlib
import functools
import inspect
import logging
import reprlib
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

from torch.utils.weak import WeakIdKeyDictionary

from .oom import drop_locals, is_lack_of_memory
from .reach import parameters_in
from .release import clear_device_cache
from .rollback import Rollback
from .sizes import whole_number

logger = logging.getLogger("elbowroom.memory_utils")

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_Self = TypeVar("_Self")
_Reducer = Callable[[], int] | Callable[[int], int]


class _Decorator(Protocol):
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
    """Call `function` with a batch size first, and with a tenth less each time that it runs out of memory.

    A later call starts from the size that last worked. `reduce_batch_size_fn` gives the next size, from no argument or
    from the size that failed. `min_batch_size` is the last that is tried.
    """
    start = whole_number("starting_batch_size", starting_batch_size, 0)
    floor = whole_number("min_batch_size", min_batch_size, 1)
    if 0 < start < floor:
        raise ValueError(f"`starting_batch_size` is {start}, which is under the `min_batch_size` of {floor}.")
    reduce = _reducer(reduce_batch_size_fn)

    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        return _wrap(function, start, reduce, floor)

    return decorate if function is None else decorate(function)


def _wrap(function: Any, start: int, reduce: Callable[[int], int], floor: int) -> Any:
    if not callable(function):
        raise TypeError(f"`function` must be callable, not {function!r}. Give a size as `starting_batch_size=`.")
    named = function
    while isinstance(named, functools.partial):
        named = named.func
    name = getattr(named, "__name__", type(named).__name__)
    if inspect.isgeneratorfunction(named) or inspect.iscoroutinefunction(named) or inspect.isasyncgenfunction(named):
        raise TypeError(f"`{name}` does its work after the call returns, so running out of memory cannot be caught.")
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    is_method = bool(parameters) and parameters[0].name in ("self", "cls")
    place = int(is_method)  # of the batch size, among the arguments
    worked = WeakIdKeyDictionary()  # sizes, for each object of a method

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _check_call(name, signature, place, args, kwargs)
        owner = args[0] if is_method and args and type(args[0]).__weakrefoffset__ else wrapper
        size, earlier = worked.get(owner, start), sys.exception()
        if not size:
            raise _none_found(1)
        while True:
            with Rollback(parameters_in([function, *args, *kwargs.values()])) as gradients:
                try:
                    result = function(*args[:place], size, *args[place:], **kwargs)
                except Exception as error:
                    if not is_lack_of_memory(error, earlier):
                        raise
                    drop_locals(error, earlier)
                    gradients.undo()
                    if size <= floor or (smaller := reduce(size)) < floor == 1:
                        raise _none_found(floor) from error
                else:
                    worked[owner] = size
                    return result
            failed, size = size, max(smaller, floor)
            logger.warning("`%s` ran out of memory with a batch size of %d. Trying %d.", name, failed, size)
            clear_device_cache(garbage_collection=True)  # only now is the error gone, with all that it holds

    functools.update_wrapper(wrapper, named, updated=["__dict__"] if inspect.isroutine(named) else [])
    wrapper.__name__ = name
    if place < len(parameters) and parameters[place].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[place]
    vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
    return wrapper


def _none_found(floor: int) -> RuntimeError:
    return RuntimeError(f"No executable batch size found, reached {'zero' if floor == 1 else f'the floor of {floor}'}.")


def _reducer(given: Any) -> Callable[[int], int]:
    if given is None:
        return lambda size: int(size * 0.9)
    if not callable(given):
        raise TypeError(f"`reduce_batch_size_fn` must be callable, not {given!r}.")
    takes_size = False
    with contextlib.suppress(ValueError):  # a built-in with no signature
        takes_size = not _binds(inspect.signature(given), (), {})

    def reduce(size: int) -> int:
        smaller = whole_number("reduce_batch_size_fn()", given(size) if takes_size else given(), 0)
        if smaller >= size:
            raise ValueError(f"`reduce_batch_size_fn` gave {smaller} after {size} failed. It must give a smaller size.")
        return smaller

    return reduce


def _binds(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _check_call(name: str, signature: inspect.Signature, place: int, args: tuple[Any, ...], kwargs: Any) -> None:
    if _binds(signature, (*args[:place], 1, *args[place:]), kwargs):
        return
    names = list(signature.parameters)[place:]
    if not names or not _binds(signature, args, kwargs):
        return  # the call will say what is wrong, or a decorator inside adds what is missing
    shown = []
    for key, value in signature.bind(*args, **kwargs).arguments.items():
        if key in names[1:]:
            is_many = signature.parameters[key].kind is inspect.Parameter.VAR_KEYWORD
            shown += [f"{own}={reprlib.repr(each)}" for own, each in (value if is_many else {key: value}).items()]
    raise TypeError(
        f"Batch size was passed into `{name}` as the first argument when called. The decorator passes it, so call "
        f"`{name}({', '.join(shown)})`."
    )
