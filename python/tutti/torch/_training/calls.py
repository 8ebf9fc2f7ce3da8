"""The calls that a script makes of its Trainer, in the parts that a job runs one after another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._comm import Comm
from ..._errors import Unrecoverable
from .batches import Batches
from .gradients import Gradients, LossOf
from .names import name_of
from .reducers import Reducer
from .skipped import SkippedUpdates
from .state import STEP_KEY, Progress, State

KINDS = ["start", "step", "evaluate", "close"]

ONE_STEP_IN_A_PASS = (
    "A worker that starts anew can find its place only in a loop that calls step once in each pass. "
    "Choose between your functions by trainer.steps."
)


class Call:
    """This class does nothing, and so serves for the start and the close. Every part may run again after a failure."""

    def __init__(self, kind: str, function: str = "") -> None:
        self.kind, self.function = kind, function
        self.result: Any = None

    def enter(self, progress: Progress) -> None:
        progress.call, progress.function = self.kind, self.function

    def compute(self, comm: Comm, rank: int, size: int) -> None:
        """Leaves the state as it is."""

    def apply(self) -> None:
        """Changes the state."""

    def commit(self, progress: Progress) -> None:
        progress.version += 1
        progress.call = "start"

    def recall(self, rank: int, size: int) -> Any:
        """Returns what this call has returned to the other workers. It is for a worker that is catching up."""


class Step(Call):
    def __init__(
        self,
        state: State,
        batches: Batches,
        reducer: Reducer,
        skipped: SkippedUpdates,
        loss_of: LossOf,
        apply: Callable[[], object],
    ) -> None:
        super().__init__("step", name_of(loss_of, apply))
        self.number = state.progress.steps
        """The value of trainer.steps when the script made this call."""
        self._state, self._batches, self._reducer, self._skipped = state, batches, reducer, skipped
        self._loss_of, self._apply = loss_of, apply

    def check_stands_for(self, function: str) -> None:
        """Refuses to take the place of a step that has had another function, unless this one is new to the job."""
        if function and self.function != function and self.function in self._state.progress.step_functions:
            raise Unrecoverable(
                f"after {self.number} steps, this worker gives step {self.function}, where the job has had {function}. "
                + ONE_STEP_IN_A_PASS
            )

    def compute(self, comm: Comm, rank: int, size: int) -> None:
        steps = self._state.progress.steps
        self._gradients = Gradients(self._state, self._batches, self._reducer, self._batches.place(steps, rank, size))
        with _seeded(steps, self._state.model.device):
            self._gradients.compute(self._loss_of, comm)

    def apply(self) -> None:
        self._before = self._state.small.record()
        self._gradients.update_buffers()
        with self._skipped.watching():
            self._apply()

    def commit(self, progress: Progress) -> None:
        super().commit(progress)
        progress.steps, progress.evaluations, progress.has_stepped = progress.steps + 1, 0, True
        progress.loss = self.result = self.loss()
        progress.journal = {key: each for key, each in progress.journal.items() if key[0] == progress.steps - 1}
        progress.journal[progress.steps, 0] = self.function, self.result, self._state.small.record()
        progress.before_last_step = self._before
        self._state.optimizer.param_groups[0][STEP_KEY] = progress.steps
        if self._skipped.has_stepped:
            self._reducer.commit()

    def loss(self) -> float:
        return self._gradients.loss()

    def recall(self, rank: int, size: int) -> float:
        progress = self._state.progress
        if last := progress.journal.get((progress.steps, 0)):
            self._state.small.rewind(last[2])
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
