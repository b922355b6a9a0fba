"""The copy of the policy that async rollouts sample from."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..model.policy import Policy
from ..model.private_api import copy_tensors
from ..model.weights import clone_model, trainable


class RolloutPolicy(Policy):
    """A clone of the trained policy. It shares the frozen weights, and its trainable ones change only in `sync`.

    Attributes:
        stream: The CUDA stream to sample in, or None on a CPU.
    """

    def __init__(self, trained: Policy) -> None:
        model = clone_model(trained.model)
        vision = trained.vision and trained.vision.for_clone(model)
        super().__init__(
            model, trained.settings, trained.hardware, is_clone=True, vision=vision, head_copy=trained.head_copy
        )
        self._trained = trained
        self._sources, self._targets = (list(trainable(policy.model).values()) for policy in (trained, self))
        self._updates: torch.cuda.Stream | None = None
        # On the trainer's stream, each token would wait behind a whole backward. It is made once, as the allocator
        # and cuBLAS keep memory for each stream.
        self.stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None

    def follow_this_thread(self) -> None:
        """Note the stream on which the caller will update the trainer's weights."""
        self._updates = None if self.stream is None else torch.cuda.current_stream(self.stream.device)

    @torch.no_grad()
    def sync(self) -> int:
        """Copy the trainer's weights, and return their version."""
        with self._trained.update_lock, self._between_updates():
            copy_tensors(self._targets, self._sources)
            self.version = self._trained.version
            return self.version

    @contextmanager
    def _between_updates(self) -> Iterator[None]:
        """Queue the block's kernels on the trainer's stream, where the lock puts them between two updates."""
        if self._updates is None:
            yield
            return
        sampling = torch.cuda.current_stream(self._updates.device)
        self._updates.wait_stream(sampling)  # The last rollout has to be done with the old weights.
        with torch.cuda.stream(self._updates):
            yield
        sampling.wait_stream(self._updates)  # The next rollout has to see the new ones.
