"""What NVML says of the simulated device: this process is alone on it."""

import os
from types import ModuleType, SimpleNamespace

from .native import used_bytes


def install(pynvml: ModuleType) -> None:
    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: int(uuid.removeprefix("GPU-00000000-0000-0000-0000-")),
        nvmlDeviceGetComputeRunningProcesses=lambda device: [
            SimpleNamespace(pid=os.getpid(), usedGpuMemory=used_bytes(device))
        ],
    )
