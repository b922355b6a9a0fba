"""Data parallelism with a full copy of the model on each rank.

torch's DDP wrapper sums gradients during backward, so every rank would need a micro-batch. Here a rank may have none.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .ranks import Ranks

_BUCKET = 2**25  # Tensors are sent together in buckets of this many bytes.


def broadcast_weights(weights: Sequence[Tensor]) -> None:
    """Give every rank the values that these weights have on rank 0."""
    _run_in_buckets(lambda flat: dist.broadcast(flat, 0), weights)


def sum_gradients(weights: Sequence[Tensor], ranks: Ranks) -> None:
    """Sum the gradients over the ranks. Each rank's loss is its share of the step's, so no mean is taken."""
    has_grad = ranks.gather([weight.grad is not None for weight in weights])
    for weight, *on_ranks in zip(weights, *has_grad, strict=True):
        if weight.grad is None and any(on_ranks):
            weight.grad = torch.zeros_like(weight)
    _run_in_buckets(dist.all_reduce, [weight.grad for weight in weights if weight.grad is not None])


@torch.no_grad()
def _run_in_buckets(collective: Callable[[Tensor], object], tensors: Sequence[Tensor]) -> None:
    """Apply an in-place collective to all the tensors, with one call for each bucket."""
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0].detach())
        else:
            collective(flat := torch.cat([tensor.flatten() for tensor in bucket]))
            for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield runs of tensors that have one dtype and fit in a bucket. A larger tensor comes alone."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > _BUCKET or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
