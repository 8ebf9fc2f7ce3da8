"""The calls that a script makes of its Trainer, in the parts that a job runs one after another."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..._comm import Comm
from ..._errors import InvalidArgument
from ..._ops import Reduction
from .batches import Batches
from .gradients import Gradients, LossOf
from .messages import all_reduce_tensor
from .state import STEP_KEY, Progress, State, leaves, map_leaves

KINDS = ["start", "step", "evaluate", "close"]


class Call:
    """This class does nothing, and so serves for the start and the close. Every part may run again after a failure."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def compute(self, comm: Comm, rank: int, size: int) -> None:
        """Leaves the state as it is."""

    def apply(self) -> None:
        """Changes the state."""

    def commit(self, progress: Progress) -> None:
        progress.version += 1
        progress.call = "start"

    def result(self, progress: Progress) -> Any:
        """Returns what this call has returned, to this worker or to the others."""


class SkippedUpdates:
    """Finds a script that leaves out the optimizer's step to accumulate gradients, which the next step would drop.

    A GradScaler leaves out the step for gradients that are not finite, and a script may drop them with zero_grad.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.flags = False, False
        """Whether the last step has left gradients unused on this worker, and whether any were not finite."""
        self._has_stepped = self._has_dropped = False
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]

    @contextlib.contextmanager
    def watching(self, gradients: Gradients) -> Iterator[None]:
        self._has_stepped = False
        yield
        are_left, are_finite = (False, True) if self._has_stepped else gradients.are_left_and_finite()
        self.flags = are_left, not are_finite

    def merge(self, any_are_left: int, any_are_not_finite: int) -> None:
        self._has_dropped |= bool(any_are_left and not any_are_not_finite)
        self.flags = False, False

    def _before_step(self, *_: object) -> None:
        self._has_stepped = True
        self.check()

    def check(self) -> None:
        if self._has_dropped:
            raise InvalidArgument(
                "an earlier step's apply did not step the optimizer, and its gradients are gone: each step begins with "
                "none. To accumulate gradients, use a larger batch and micro_batch_size. To skip a step, "
                "call zero_grad."
            )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class Step(Call):
    def __init__(
        self, state: State, batches: Batches, skipped: SkippedUpdates, loss_of: LossOf, apply: Callable[[], object]
    ) -> None:
        super().__init__("step")
        self._state, self._batches, self._skipped, self._loss_of, self._apply = state, batches, skipped, loss_of, apply

    def compute(self, comm: Comm, rank: int, size: int) -> None:
        steps = self._state.progress.steps
        self._gradients = Gradients(self._state, self._batches, self._batches.place(steps, rank, size))
        with _seeded(steps, self._state.model.device):
            self._gradients.compute(self._loss_of, comm)

    def apply(self) -> None:
        self._gradients.update_buffers()
        with self._skipped.watching(self._gradients):
            self._apply()

    def commit(self, progress: Progress) -> None:
        super().commit(progress)
        progress.steps, progress.evaluations, progress.has_stepped = progress.steps + 1, 0, True
        progress.loss = self.loss()
        self._state.note_schedulers()
        self._state.optimizer.param_groups[0][STEP_KEY] = progress.steps

    def loss(self) -> float:
        return self._gradients.loss()

    def result(self, progress: Progress) -> float:
        return progress.loss


@contextlib.contextmanager
def _seeded(step: int, device: torch.device) -> Iterator[None]:
    """Gives each run of a step the same random numbers, which follow from the worker's own seed."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [each.get_state() for each in generators]
    for each in generators:
        each.manual_seed(hash((each.initial_seed(), step)))
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)


class Evaluation(Call):
    def __init__(self, state: State, function: Callable[[int, int], Any], op: Reduction) -> None:
        super().__init__("evaluate")
        self._model, self._function, self._op = state.model, function, op
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None)
        self._name = f"{code.co_qualname}:{code.co_firstlineno}" if code else type(function).__qualname__
        self._reduced: Any = math.nan

    def compute(self, comm: Comm, rank: int, size: int) -> None:
        with self._model.evaluating():
            own = self._function(rank, size)
        # This is a mismatch for a rank that is in one more forward pass, and so keeps it from waiting.
        if group := self._model.shard_group():
            dist.all_reduce(torch.zeros(1, device=self._model.device), group=group)
        self._reduced = self._reduce(own, comm)

    def _reduce(self, tree: Any, comm: Comm) -> Any:
        """A result is made of whole numbers only if every worker's is, so a flag for each part is reduced as well."""
        parts = [_as_tensor(leaf) for _, leaf in leaves(tree) if leaf is not None]
        sign = -1 if self._op == "min" else 1
        flags = torch.tensor([sign * each.is_floating_point() for each in parts] or [0], device="cpu")
        flat = torch.cat([each.reshape(-1).double() for each in (*parts, flags)])
        if self._model.uses_process_groups:  # Their order of ranks, and so their rounding, is the same after a death.
            dist.all_reduce(flat, getattr(dist.ReduceOp, str(self._op).upper()))
        else:
            all_reduce_tensor(comm, flat, self._op)
        *values, has_floats = flat.split([each.numel() for each in (*parts, flags)])
        reduced = zip(parts, values, has_floats, strict=False)

        def like(_: object, leaf: Any) -> Any:
            if leaf is None:
                return None
            own, value, is_float = next(reduced)
            result = value.view(own.shape).to(
                torch.float64 if is_float or self._op == "avg" else torch.int64, copy=True
            )
            return result if isinstance(leaf, Tensor) and leaf.dim() else result.tolist()

        return map_leaves(like, tree)

    def commit(self, progress: Progress) -> None:
        super().commit(progress)
        progress.evaluations += 1
        progress.results[self._name] = progress.results[f"{self._name} {progress.evaluations}"] = self._reduced

    def result(self, progress: Progress) -> Any:
        """A function may be evaluated several times between two steps. If none is recorded, the result is unknown."""
        for name in f"{self._name} {progress.evaluations}", self._name:
            if name in progress.results:
                return copy.deepcopy(progress.results[name])
        return map_leaves(lambda _, leaf: None if leaf is None else leaf * math.nan, self._reduced)


def _as_tensor(leaf: Any) -> Tensor:
    try:
        return torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgument(f"evaluate reduces numbers and tensors, and has got a {type(leaf).__name__}") from None
