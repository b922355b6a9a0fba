"""Data parallelism with a whole model on each rank.

torch's DDP wrapper sums during backward, so every rank would need a pass to sum in. Here a rank may have none.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .ranks import Ranks

_BUCKET = 2**25  # bytes that travel together


@torch.no_grad()
def broadcast_weights(weights: Sequence[Tensor]) -> None:
    for bucket in _buckets(weights):
        dist.broadcast(flat := torch.cat([each.flatten() for each in bucket]), 0)
        _scatter(flat, bucket)


@torch.no_grad()
def sum_gradients(weights: Sequence[Tensor], ranks: Ranks) -> None:
    """Each rank's loss is its share of the step's, so the sum is the step's gradient."""
    used = [any(flags) for flags in zip(*ranks.gather([each.grad is not None for each in weights]), strict=True)]
    grads = []
    for weight in (weight for weight, is_used in zip(weights, used, strict=True) if is_used):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        grads.append(weight.grad)
    for bucket in _buckets(grads):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            dist.all_reduce(bucket[0])
        else:
            dist.all_reduce(flat := torch.cat([each.flatten() for each in bucket]))
            _scatter(flat, bucket)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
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


def _scatter(flat: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
