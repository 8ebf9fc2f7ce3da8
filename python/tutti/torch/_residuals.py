"""The state of error feedback."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

Part = tuple[Hashable, int]
"""A key, such as a parameter's id, and a number of elements."""


class Residuals:
    """What this rank's quantised reductions have lost so far. The next reduction of the same gradients adds it.

    The residual of a bucket is one flat tensor, which has a part for each gradient. If the buckets change, as DDP's do
    after its first step, each part moves with its gradient.
    """

    def __init__(self) -> None:
        self._buckets: dict[tuple[Part, ...], Tensor] = {}
        self._parts: dict[Hashable, Tensor] = {}  # views of the buckets, and the parts that are in none

    def of(self, parts: Sequence[Part], bucket: Tensor) -> Tensor:
        """Returns the residual of a flat bucket, in which the parts lie end to end."""
        residual = self._buckets.get(tuple(parts))
        if residual is None or residual.dtype != bucket.dtype:
            residual = self._gather(parts, bucket)
        return residual

    def _gather(self, parts: Sequence[Part], bucket: Tensor) -> Tensor:
        residual = torch.zeros_like(bucket)
        for (key, length), view in zip(parts, residual.split([length for _, length in parts]), strict=True):
            earlier = self._parts.get(key)
            if earlier is not None and len(earlier) == length:
                view.copy_(earlier)
            self._parts[key] = view
        moved = {key for key, _ in parts}
        for old in [each for each in self._buckets if not moved.isdisjoint(dict(each))]:
            del self._buckets[old]
            self._parts |= {key: self._parts[key].clone() for key, _ in old if key not in moved}  # That frees it.
        self._buckets[tuple(parts)] = residual
        return residual

    def drop(self) -> None:
        """Lets go of the tensors, and does not write them, since a failed reduction may still be using one."""
        self._buckets, self._parts = {}, {}

    def keep_if(self, condition: Tensor) -> None:
        """Clears the buckets unless a scalar is true. It does not wait for a GPU."""
        if condition.is_cpu:
            if not condition:
                self.drop()
        else:
            for residual in self._buckets.values():
                residual.masked_fill_(~condition, 0)
