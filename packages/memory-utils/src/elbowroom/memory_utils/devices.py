"""Resolve the `device` argument of the public functions."""

import torch

Device = torch.device | str | int

HOST = torch.device("cpu")


def resolve_device(device: Device | None) -> torch.device:
    """Return `device` with an explicit index. None means the current accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True) if device != "cpu" else None
    device = (accelerator or HOST) if device is None else torch.device(device)
    if device.type == "cpu":
        return HOST
    if not accelerator or device.type != accelerator.type or (device.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"There is no device {device} on this machine.")
    return torch.device(device.type, torch.accelerator.current_device_index()) if device.index is None else device
