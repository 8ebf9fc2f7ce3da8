"""Makes each of the script's calls on all workers or on none, and writes the checkpoints that are due."""

import dataclasses
import secrets
import time
from abc import ABC, abstractmethod
from array import array
from typing import Any, NamedTuple

from ..._comm import Comm
from ..._errors import Unrecoverable
from ..._member import Member
from ..._ops import all_reduce
from . import drift
from .calls import KINDS, Call, SkippedUpdates
from .checkpoints import Checkpoints
from .roster import IDLE_SECONDS
from .state import Image, Progress, State


class Stopped(BaseException):
    """This worker was asked to stop, and the job has written its checkpoint."""


class CheckIn(NamedTuple):
    """What the workers tell each other before each attempt at a call. All get the largest value of each field."""

    kind: int
    minus_kind: int
    checksum: int
    minus_checksum: int
    is_stopping: int
    wants_checkpoint: int
    is_writing: int
    has_failed_to_write: int
    has_kept_gradients: int
    has_had_infinities: int
    random: int


class Job(ABC):
    """A worker that gets the state may be elsewhere in the script than the others. It then *follows* them: its calls
    return their recorded results at once, until it comes to the call that the others are in.
    """

    member: Member

    def __init__(self, state: State, checkpoints: Checkpoints | None) -> None:
        self.state, self.checkpoints = state, checkpoints
        self.skipped = SkippedUpdates(state.optimizers)
        self.is_stopping = False
        self._awaited: Progress | None = None  # where the others are, while this worker follows them
        self._awaited_state: Image | None = None  # what this worker goes back to when it gets there
        self._checked_in_on: Comm | None = None
        self._steps_at_change = self._steps_compared = self._steps_checkpointed = -1

    @property
    def is_writer(self) -> bool:
        """The oldest member has run all of the script so far."""
        return self.member.rank == 0 and self._awaited is None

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
        if self.checkpoints:
            self.checkpoints.close()

    def run(self, call: Call) -> Any:
        while not self._passes_over(call):
            if self._attempt(call):
                break
        return call.result(self.state.progress)

    def stop(self) -> None:
        """Has the job write a checkpoint, if it has a directory for them."""
        if self.checkpoints and self._awaited is None:
            self.is_stopping = True
            try:
                self.run(Call("step"))
            except Stopped:
                return

    def _follow(self, copy: Image | None = None) -> None:
        """Is for a worker that has just got the state. The copy, if there is one, is of that state."""
        progress = self.state.progress
        self._awaited = self._awaited_state = None
        if progress.call == "start":
            return
        self._awaited = dataclasses.replace(progress)
        if progress.call != "step":  # Only a pass through the loop's body leads to that call.
            self._awaited_state = copy or self.state.capture().copied_to_host()
            progress.steps -= progress.has_stepped
            progress.evaluations = 0

    def _passes_over(self, call: Call) -> bool:
        awaited, progress = self._awaited, self.state.progress
        if awaited is None:
            return False
        is_behind = progress.steps < awaited.steps
        if call.kind == "step" and is_behind:
            progress.steps, progress.evaluations = progress.steps + 1, 0
            return True
        is_awaited = awaited.call == "evaluate" and not is_behind and progress.evaluations == awaited.evaluations
        if call.kind == "evaluate" and not is_awaited:
            progress.evaluations += 1
            return True
        if call.kind == "start":
            return True
        if self._awaited_state:
            self.state.restore(self._awaited_state)
        self.state.progress, self._awaited, self._awaited_state = awaited, None, None
        return False

    def _resume(self, step: int, call: str) -> None:
        """Loads a checkpoint. Unless that was written on the way into an evaluation, the job goes on with this call."""
        assert self.checkpoints
        self.checkpoints.load(step)
        progress = self.state.progress
        if progress.call != "evaluate":
            progress.call, progress.evaluations, progress.has_stepped = call, 0, False

    def _check_in(self, comm: Comm, call: Call) -> bool:
        """Compares the workers, and begins a checkpoint if one is due. It reports False if the call must wait."""
        steps, checkpoints = self.state.progress.steps, self.checkpoints
        if comm is not self._checked_in_on:
            self._checked_in_on, self._steps_at_change = comm, steps
            self._steps_compared, self._steps_checkpointed = steps, -1
        own = self._own_check_in(call)
        comm.do(all_reduce(values := array("q", own), values, "max"))
        everyones = CheckIn._make(values)
        self.skipped.merge(everyones.has_kept_gradients, everyones.has_had_infinities)
        if not everyones.is_stopping:  # A worker that stops may have left its loop's body early.
            self._compare(comm, everyones, call.kind == "close" or bool(everyones.wants_checkpoint))

        is_last = everyones.is_stopping or call.kind == "close"
        if checkpoints and everyones.wants_checkpoint and not everyones.is_writing:
            self._steps_checkpointed = steps
            checkpoints.begin(steps, everyones.random, self._shards_to_write(comm))
        # Training goes on while a checkpoint is written, but the next checkpoint and the end of the job wait for it.
        is_busy = everyones.wants_checkpoint or everyones.is_writing
        must_wait = is_busy if is_last else everyones.wants_checkpoint and everyones.is_writing
        if (
            checkpoints
            and is_last
            and not must_wait
            and everyones.has_failed_to_write
            and self._steps_checkpointed == steps
        ):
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
        flags = is_stopping, wants_checkpoint, is_writing, has_failed, *self.skipped.flags
        return CheckIn(kind, -kind, checksum, -checksum, *flags, secrets.randbits(62))

    def _compare(self, comm: Comm, everyones: CheckIn, is_kept: bool) -> None:
        """is_kept says that this state will be kept, in a checkpoint or as the job's result."""
        steps = self.state.progress.steps
        if everyones.kind != -everyones.minus_kind:
            calls = f"{KINDS[-everyones.minus_kind]} and others {KINDS[everyones.kind]}"
            raise Unrecoverable(
                f"after {steps} steps, some workers call {calls}: all must make the same calls of the Trainer"
            )
        if comm.size == 1:
            return
        if everyones.checksum != -everyones.minus_checksum:
            raise drift.differing_scalars(self.state, comm)
        if steps != self._steps_compared and (is_kept or drift.tensors_are_due(steps - self._steps_at_change)):
            self._steps_compared = steps
            drift.compare_tensors(self.state, comm)
