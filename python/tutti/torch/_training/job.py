"""Makes each of the script's calls on all workers or on none, and writes the checkpoints that are due."""

import contextlib
import logging
import secrets
import time
import zlib
from abc import ABC, abstractmethod
from array import array
from typing import Any, NamedTuple

from ..._comm import Comm
from ..._errors import Unrecoverable
from ..._member import Member
from ..._ops import all_reduce
from . import drift
from .calls import KINDS, ONE_STEP_IN_A_PASS, Call, Step
from .checkpoints import Checkpoints
from .following import Following
from .models import reshard_all
from .reducers import Reducer
from .roster import IDLE_SECONDS
from .skipped import SkippedUpdates
from .state import Image, State

log = logging.getLogger("tutti")


class Stopped(BaseException):
    """This worker was asked to stop, and the job has written its checkpoint."""


class CheckIn(NamedTuple):
    """What the workers tell each other before each attempt at a call. All get the largest value of each field."""

    kind: int
    minus_kind: int
    function: int
    minus_function: int
    has_new_function: int
    checksum: int
    minus_checksum: int
    is_stopping: int
    is_going_on: int
    wants_checkpoint: int
    is_writing: int
    has_failed_to_write: int
    has_kept_gradients: int
    has_had_infinities: int
    random: int


class Job(ABC):
    """What the jobs of all kinds of model have in common."""

    member: Member

    def __init__(self, state: State, reducer: Reducer, checkpoints: Checkpoints | None) -> None:
        self.state, self.reducer, self.checkpoints = state, reducer, checkpoints
        self.skipped = SkippedUpdates(state)
        self.is_stopping = False
        self._following: Following | None = None
        self._checked_in_on: Comm | None = None
        self._steps_at_change = self._steps_checkpointed = -1
        self._steps_compared = self._version_compared = -1

    @property
    def is_writer(self) -> bool:
        """The oldest member has run all of the script so far."""
        return self.member.rank == 0 and not self._following

    @property
    @abstractmethod
    def place(self) -> tuple[int, int]:
        """This worker's rank, and the number of workers."""

    @abstractmethod
    def _attempt(self, call: Call) -> bool:
        """Reports whether the call has been committed."""

    @abstractmethod
    def _shards_to_write(self, comm: Comm) -> dict[int, Image]:
        """Returns this worker's part of a checkpoint of the present state."""

    @abstractmethod
    def close(self) -> None:
        """Does what is left to do together, before this worker leaves a job whose work is done."""

    def abandon(self) -> None:  # noqa: B027
        """Keeps the other workers from waiting for this one, which is giving up a call."""

    def release(self) -> None:
        """Frees what the job holds, whether or not it has succeeded."""
        self.skipped.close()
        self.reducer.close()
        if self.checkpoints:
            self.checkpoints.close()

    def run(self, call: Call) -> Any:
        while not (self._following and self._following.passes_over(call)):
            self._following = None
            if isinstance(call, Step):
                self._finish_resuming(call)
            if self._attempt(call):
                return call.result
        return self._recall(call)

    def _recall(self, call: Call) -> Any:
        return call.recall(*self.place)

    def stop(self) -> None:
        """Has the job write a checkpoint, if it has a directory for them. The script is between two calls."""
        if self.checkpoints and not self._following:
            self.is_stopping = True
            with contextlib.suppress(Stopped):
                self.run(Call("start"))

    @property
    def _steps_of_job(self) -> int:
        return (self._following.awaited if self._following else self.state.progress).steps

    def _follow(self, copy: Image | None = None) -> None:
        """Is for a worker that has just got the state. The copy, if there is one, is of that state."""
        self._following = None if self.state.progress.call == "start" else Following(self.state, copy)

    def _resume(self, step: int, is_start: bool) -> None:
        """Loads a checkpoint, either as the job starts or while the other workers are in their loops."""
        assert self.checkpoints
        self.checkpoints.load(step)
        progress = self.state.progress
        if progress.call != "evaluate":
            progress.resumed_from = step if is_start and progress.call == "step" else None
            progress.call, progress.evaluations, progress.has_stepped = "start" if is_start else "step", 0, False

    def _finish_resuming(self, step: Step) -> None:
        """Undoes what the script has done on its way to the first step, since the checkpoint had been through that."""
        progress = self.state.progress
        if not self.checkpoints or progress.resumed_from is None:
            return
        rates = self._learning_rates()
        reshard_all()
        self.checkpoints.load(progress.resumed_from)
        step.check_stands_for(self.state.progress.function)
        self.state.progress, progress.resumed_from = progress, None
        if rates != self._learning_rates() and self.is_writer:
            log.warning("tutti: the first step has the checkpoint's learning rates, and not the script's %s", rates)

    def _learning_rates(self) -> list[float]:
        return [float(group.get("lr", 0)) for each in self.state.optimizers for group in each.param_groups]

    def _check_in(self, comm: Comm, call: Call) -> bool:
        """Compares the workers, and begins a checkpoint if one is due. It reports False if the call must wait."""
        steps, checkpoints = self.state.progress.steps, self.checkpoints
        if comm is not self._checked_in_on:
            self._checked_in_on, self._steps_at_change = comm, steps
            self._steps_compared = self._version_compared = self._steps_checkpointed = -1
        own = self._own_check_in(call)
        comm.do(all_reduce(values := array("q", own), values, "max"))
        everyones = CheckIn._make(values)
        self.skipped.merge(everyones.has_kept_gradients, everyones.has_had_infinities)
        if self.state.model.is_sharded:  # Its apply runs before the vote, where an error would not reach all ranks.
            self.skipped.check()
        is_last = everyones.is_stopping or call.kind == "close"
        if not (everyones.is_stopping and everyones.is_going_on):  # The two may be at different places in the script.
            self._compare(comm, everyones, bool(is_last or everyones.wants_checkpoint))
        if isinstance(call, Step) and not everyones.is_stopping:
            self._compare_functions(everyones, call)

        if checkpoints and everyones.wants_checkpoint and not everyones.is_writing:
            self._steps_checkpointed = steps
            checkpoints.begin(steps, everyones.random, self._shards_to_write(comm))
        # Training goes on while a checkpoint is written, but the next checkpoint and the end of the job wait for it.
        is_busy = everyones.wants_checkpoint or everyones.is_writing
        must_wait = is_busy if is_last else everyones.wants_checkpoint and everyones.is_writing
        has_failed = everyones.has_failed_to_write and self._steps_checkpointed == steps
        if checkpoints and is_last and has_failed and not must_wait:
            cause = checkpoints.failure or "another worker's log says why"
            raise Unrecoverable(f"cannot write the last checkpoint, {checkpoints.path(steps)}: {cause}")
        if own.is_stopping and not must_wait:
            raise Stopped
        if must_wait or everyones.is_stopping:
            time.sleep(IDLE_SECONDS)
            return False
        return True

    def _own_check_in(self, call: Call) -> CheckIn:
        steps, checkpoints, is_stopping = self.state.progress.steps, self.checkpoints, self.is_stopping
        kind, checksum = KINDS.index(call.kind), drift.checksum_of_scalars(self.state)
        wants_checkpoint = is_writing = has_failed = False
        if checkpoints:
            is_due = is_stopping or call.kind == "close" or call.kind == "step" and checkpoints.is_due(steps)
            wants_checkpoint = is_due and steps != self._steps_checkpointed and checkpoints.lacks(steps)
            is_writing = checkpoints.is_writing()
            has_failed = checkpoints.failure is not None
        flags = is_stopping, not is_stopping, wants_checkpoint, is_writing, has_failed, *self.skipped.flags
        function = zlib.crc32(call.function.encode())
        functions = function, -function, call.function not in self.state.progress.step_functions
        return CheckIn(kind, -kind, *functions, checksum, -checksum, *flags, secrets.randbits(62))

    def _compare(self, comm: Comm, everyones: CheckIn, is_kept: bool) -> None:
        """is_kept says that this state will be kept, in a checkpoint or as the job's result."""
        steps = self.state.progress.steps
        if everyones.kind != -everyones.minus_kind and not everyones.is_stopping:
            calls = f"{KINDS[-everyones.minus_kind]} and others {KINDS[everyones.kind]}"
            raise Unrecoverable(
                f"after {steps} steps, some workers call {calls}: all must make the same calls of the Trainer"
            )
        if comm.size == 1:
            return
        if everyones.checksum != -everyones.minus_checksum:
            raise drift.differing_scalars(self.state, comm)
        is_due = steps != self._steps_compared and drift.tensors_are_due(steps - self._steps_at_change)
        if is_due or is_kept and self.state.progress.version != self._version_compared:
            self._steps_compared, self._version_compared = steps, self.state.progress.version
            drift.compare_tensors(self.state, comm)

    def _compare_functions(self, everyones: CheckIn, step: Step) -> None:
        if everyones.function == -everyones.minus_function:
            self.state.progress.step_functions |= {step.function}
        elif not everyones.has_new_function:
            raise Unrecoverable(
                f"after {step.number} steps, the workers give step different functions. {ONE_STEP_IN_A_PASS}"
            )
