"""A call of evaluate, which runs a function on every worker and reduces its results."""

import copy
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._comm import Comm
from ..._errors import InvalidArgument, Unrecoverable
from ..._ops import Reduction
from . import set_up
from .calls import Call
from .messages import all_reduce_tensor
from .names import name_of
from .state import Progress, State
from .trees import leaves, map_leaves


class Evaluation(Call):
    def __init__(self, state: State, function: Callable[[int, int], Any], op: Reduction, site: str) -> None:
        super().__init__("evaluate", name_of(function))
        self._state, self._model, self._function, self._op = state, state.model, function, op
        self._site = f"{self.function} at {site}"

    def compute(self, comm: Comm, rank: int, size: int) -> None:
        with self._model.evaluating():
            own = self._function(rank, size)
        # This is a mismatch for a rank that is in one more forward pass, and so keeps it from waiting.
        if group := self._model.shard_group():
            dist.all_reduce(torch.zeros(1, device=self._model.device), group=group)
        self.result = self._reduce(own, comm)

    def _reduce(self, tree: Any, comm: Comm) -> Any:
        """A result is made of whole numbers only if every worker's is, so a flag for each part is reduced as well."""
        parts = dict(sorted((repr(path), _as_tensor(leaf)) for path, leaf in leaves(tree) if leaf is not None))
        self._check_form({path: tuple(each.shape) for path, each in parts.items()}, comm)
        sign = -1 if self._op == "min" else 1
        flags = torch.tensor([sign * each.is_floating_point() for each in parts.values()] or [0], device="cpu")
        flat = torch.cat([each.reshape(-1).double() for each in (*parts.values(), flags)])
        if self._model.uses_process_groups:  # Their order of ranks, and so their rounding, is the same after a death.
            dist.all_reduce(flat, getattr(dist.ReduceOp, str(self._op).upper()))
        else:
            all_reduce_tensor(comm, flat, self._op)
        *values, has_floats = flat.split([each.numel() for each in (*parts.values(), flags)])
        reduced = {
            path: value.view(own.shape).to(torch.float64 if is_float or self._op == "avg" else torch.int64, copy=True)
            for (path, own), value, is_float in zip(parts.items(), values, has_floats, strict=False)
        }

        def like(path: object, leaf: Any) -> Any:
            if leaf is None:
                return None
            return reduced[repr(path)] if isinstance(leaf, Tensor) and leaf.dim() else reduced[repr(path)].tolist()

        return map_leaves(like, tree)

    def _check_form(self, shapes: dict[str, tuple[int, ...]], comm: Comm) -> None:
        checksum = zlib.crc32(repr(shapes).encode())
        extremes = torch.tensor([checksum, -checksum], device="cpu")
        all_reduce_tensor(comm, extremes, "max")
        if extremes.sum():
            raise Unrecoverable(
                f"evaluate needs the same keys and shapes from every worker, and not all have this one's: {shapes}"
            )

    def commit(self, progress: Progress) -> None:
        super().commit(progress)
        progress.evaluations += 1
        if progress.resumed_from is not None and (key := self._key_in_journal(progress)):
            self._state.small.rewind(progress.journal[key][2])  # The checkpoint has been through the code that follows.
        progress.results[self.function] = result = copy.deepcopy(self.result)
        progress.journal[progress.steps, progress.evaluations] = self._site, result, self._state.small.record()

    def recall(self, rank: int, size: int) -> Any:
        progress = self._state.progress
        if key := self._key_in_journal(progress):
            _, result, recorded = progress.journal[key]
            self._state.small.rewind(recorded)
            return copy.deepcopy(result)
        if self.function in progress.results:
            return copy.deepcopy(progress.results[self.function])
        with set_up.rehearsing(), self._model.evaluating():  # The job has gone back to before any such call.
            own = self._function(rank, size)
        return map_leaves(lambda _, leaf: None if leaf is None else _unknown_like(leaf), own)

    def _key_in_journal(self, progress: Progress) -> tuple[int, int] | None:
        """A site may be reached several times between two steps, and a newcomer may skip the calls before it."""
        keys = [key for key, each in progress.journal.items() if (key[0], each[0]) == (progress.steps, self._site)]
        return max(keys, key=lambda key: (key[1] == progress.evaluations, key), default=None)


def _unknown_like(leaf: Any) -> Any:
    unknown = _as_tensor(leaf).double() * math.nan
    return unknown if isinstance(leaf, Tensor) and leaf.dim() else unknown.tolist()


def _as_tensor(leaf: Any) -> Tensor:
    try:
        return torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgument(f"evaluate reduces numbers and tensors, and has got a {type(leaf).__name__}") from None
