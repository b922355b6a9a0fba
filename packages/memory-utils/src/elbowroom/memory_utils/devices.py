"""Which device a call means."""

import torch

Device = torch.device | str | int

HOST = torch.device("cpu")


def resolve(device: Device | None) -> torch.device:
    """With its index. None is the current accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True) if device != "cpu" else None
    place = (accelerator or HOST) if device is None else torch.device(device)
    if place.type == "cpu":
        return HOST
    if accelerator is None or place.type != accelerator.type or (place.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"There is no device {place} on this machine.")
    return torch.device(place.type, torch.accelerator.current_device_index() if place.index is None else place.index)
