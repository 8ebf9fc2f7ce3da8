"""The state of error feedback."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

Part = tuple[Hashable, int]
"""A key, such as a parameter's id, and a number of elements."""

LIMIT = 0.5
"""How far the residuals may move a result, relative to the new gradients' norm. Two roundings to 4 bits lose about a
seventh of that norm, and about a third where each block has one large value, so steady training stays below this."""


class Residuals:
    """What this rank's quantised reductions have lost so far. The next reduction of the same gradients adds it.

    The residual of a bucket is one flat tensor, which has a part for each gradient. If the buckets change, as DDP's do
    after its first step, each part moves with its gradient.
    """

    def __init__(self) -> None:
        self._buckets: dict[tuple[Part, ...], Tensor] = {}
        self._parts: dict[Hashable, Tensor] = {}  # views of the buckets, and the parts that are in none

    def of(self, parts: Sequence[Part], bucket: Tensor, ranks: int, rows: int = 1) -> Tensor:
        """Returns the residual to add to a flat bucket of new gradients, which so many ranks reduce.

        The bucket has rows of equal length, and the parts lie end to end in each.
        """
        residual = self._buckets.get(tuple(parts))
        if residual is None or residual.dtype != bucket.dtype:
            residual = self._gather(parts, bucket, rows)
        # A rank has its share of what the rounding of the whole sum has lost, and so a norm that grows as √ranks.
        _limit(residual, LIMIT * math.sqrt(ranks) * _norm(bucket))
        return residual

    def _gather(self, parts: Sequence[Part], bucket: Tensor, rows: int) -> Tensor:
        residual, lengths = torch.zeros_like(bucket), [length for _, length in parts]
        for (key, _), view in zip(parts, residual.view(rows, sum(lengths)).split(lengths, dim=1), strict=True):
            earlier = self._parts.get(key)
            if earlier is not None and earlier.shape == view.shape:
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
        """Clears the residuals unless a scalar is true. It does not wait for a GPU."""
        if condition.is_cpu:
            if not condition:
                self.drop()
        else:
            loose = [each for each in self._parts.values() if not each._is_view()]
            for residual in *self._buckets.values(), *loose:
                residual.masked_fill_(~condition, 0)


def _limit(residual: Tensor, norm: Tensor) -> None:
    """Shrinks a residual that exceeds a norm, and the further it does, the nearer to zero. It does not wait for a GPU.

    The script may have clipped a spike in the gradients. What its rounding lost would then swamp the next steps.
    """
    factor = (norm / _norm(residual)).square().clamp(max=1).nan_to_num(0)
    if not factor.is_cpu or factor < 1:
        residual.mul_(factor)


def _norm(values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)  # The norm of float16 values may overflow.
    norm: Tensor = torch.linalg.vector_norm(values, dtype=wide)
    return norm
