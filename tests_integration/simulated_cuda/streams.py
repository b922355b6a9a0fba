"""The base classes of torch.cuda's streams and events, on torch's generic ones."""

from typing import Any

from torch import _C

from .native import native

CUDA = 1  # c10::DeviceType::CUDA


class StreamBase(_C.Stream):
    def __new__(cls, priority: int = 0, **identity: int) -> Any:
        return super().__new__(cls, **identity) if identity else super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id


class EventBase:
    """It holds a generic event, as those refuse a subclass in `elapsed_time`."""

    def __new__(cls, enable_timing: bool = False, **_: bool) -> Any:
        event = super().__new__(cls)
        event._generic = _C.Event("cuda", enable_timing=enable_timing)
        return event

    @property
    def cuda_event(self) -> int:
        return self._generic.event_id

    def record(self, stream: Any) -> None:
        self._generic.record(stream)

    def wait(self, stream: Any) -> None:
        self._generic.wait(stream)

    def query(self) -> bool:
        return self._generic.query()

    def synchronize(self) -> None:
        self._generic.synchronize()

    def elapsed_time(self, end: "EventBase") -> float:
        return self._generic.elapsed_time(end._generic)


def current_stream(device: int) -> tuple[int, int, int]:
    return native.get_stream(device), device, CUDA


def default_stream(device: int) -> tuple[int, int, int]:
    return 0, device, CUDA


def set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    """As in torch, this moves the thread to the stream's device too."""
    native.set_device(device_index)
    native.set_stream(device_index, stream_id)
