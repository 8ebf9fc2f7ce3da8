"""The job of a plain model. Every worker has the whole state, so any number of them can go on."""

import dataclasses
import pickle
import secrets
from collections.abc import Callable

from ..._comm import Comm
from ..._errors import InvalidArgument, Timeout, Unrecoverable
from ..._member import Change, Hooks, Member
from .calls import Call
from .checkpoints import Checkpoints
from .job import Job, Stopped
from .messages import receive_tensors, send_tensors
from .reducers import Reducer
from .state import Image, State

STOP_SECONDS = 5
"""A worker that is asked to stop waits this long for the others, and then writes the checkpoint alone."""
REPAIR_SECONDS = 30
"""A wait for the group may last this much longer than two timeouts, which lets it evict a silent worker."""


class ElasticJob(Job):
    def __init__(
        self,
        state: State,
        reducer: Reducer,
        checkpoints: Checkpoints | None,
        *,
        min_size: int,
        max_size: int | None,
        name: str,
        on_change: Callable[[Change], object] | None,
        timeout: float | None,
    ) -> None:
        super().__init__(state, reducer, checkpoints)
        self._on_change = on_change
        self._has_looked_for_checkpoint = False
        self._image: Image | None = None  # the state that is on its way to a newcomer, or to this worker
        self.member = Member(
            Hooks(self._describe, self._prepare, self._report, self._send, self._receive),
            min_size=min_size,
            max_size=max_size,
            name=name,
            device=state.model.device.index if state.model.device.type == "cuda" else None,
            wait_limit=timeout,
        )
        self.member.evict_when_late(timeout)
        self.member.wait_limit = timeout and 2 * timeout + REPAIR_SECONDS
        self.member.while_waiting = self._stop_if_asked
        if not self._following:
            self._follow()

    @property
    def place(self) -> tuple[int, int]:
        return self.member.rank, self.member.size

    def close(self) -> None:
        self.stop()

    def _attempt(self, call: Call) -> bool:
        call.enter(self.state.progress)
        try:
            comm = self.member.begin()
            return not self._following and self._perform(comm, call)
        except (Timeout, Stopped):
            self._write_alone()
            raise

    def _perform(self, comm: Comm, call: Call) -> bool:
        try:
            if is_performed := self._check_in(comm, call):
                call.compute(comm, comm.rank, comm.size)
        except Stopped:  # Only a member that is between two steps can end the job.
            if self.member.vote():
                self.member.apply()
            raise
        except Unrecoverable:
            raise
        except Exception as failure:
            return self.member.vote(failure)
        if not self.member.vote():
            return False

        def commit() -> None:
            call.apply()
            call.commit(self.state.progress)

        self.member.apply(commit if is_performed else object)
        return is_performed

    def _shards_to_write(self, comm: Comm) -> dict[int, Image]:
        return {0: self.state.capture()} if comm.rank == 0 else {}

    def _stop_if_asked(self, waited: float) -> None:
        if self.is_stopping and waited > STOP_SECONDS:
            raise Stopped

    def _write_alone(self) -> None:
        steps = self.state.progress.steps
        if self.checkpoints and self.is_writer and self._image is None:
            self.checkpoints.wait()
            if self.checkpoints.lacks(steps):
                self.checkpoints.begin(steps, secrets.randbits(62), {0: self.state.capture()})

    def _resume_if_founder(self) -> None:
        if not self._has_looked_for_checkpoint and self.checkpoints and (steps := self.checkpoints.steps()):
            self._resume(steps[-1], is_start=True)
        self._has_looked_for_checkpoint = True

    def _describe(self) -> bytes:
        self._resume_if_founder()
        image = self.state.capture()
        return pickle.dumps((image.skeleton, image.entries, self.reducer.options))

    def _send(self, comm: Comm, ranks: list[int]) -> None:
        send_tensors(comm, self.state.capture().tensors, ranks)

    def _prepare(self, description: bytes) -> None:
        described = pickle.loads(description)
        if not isinstance(described, tuple):
            raise InvalidArgument("this job trains a DDP or FSDP2 model, and this worker has a plain one")
        skeleton, entries, options = described
        if options != self.reducer.options:
            raise InvalidArgument(f"this job trains with {options}, and this worker has {self.reducer.options}")
        self._has_looked_for_checkpoint = True
        self._image = Image(skeleton, entries, self.state.places_for(entries))

    def _receive(self, comm: Comm, source: int) -> None:
        assert self._image
        receive_tensors(comm, self._image.tensors, source)
        self.state.install(self._image)
        self.reducer.drop_residuals()
        self._image = None
        self._follow()

    def _report(self, change: Change) -> None:
        self._resume_if_founder()
        if self._on_change:
            self._on_change(dataclasses.replace(change, steps=self._steps_of_job))
