"""The job of an FSDP2 or DDP model. Its ranks keep their numbers, and steps wait until a lost one is replaced."""

import logging
import secrets
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..._backend import finds_group
from ..._comm import Comm
from ..._errors import Error, InvalidArgument, Unrecoverable
from ..._member import Change
from . import drift, recovery, roster, set_up
from .calls import Call, Step
from .checkpoints import Checkpoints
from .job import Job
from .messages import fail, gather_objects, is_failure
from .models import reshard_all
from .process_groups import ProcessGroups, await_founders
from .recovery import Status
from .reducers import Reducer
from .replicas import Replica, Shard
from .stall import Stall
from .state import Image, State

log = logging.getLogger("tutti")

ATTEMPTS = 3
"""A call that fails this often, with no change of the members, fails for a reason that no repair cures."""


class FixedJob(Job):
    """Each attempt at a call is one step of the elastic group, and so is each round of waiting or of recovery.

    A rank that dies may not have given its latest state to its holder. All then go back to the call before. The
    replacement makes that call from its script, and the survivors *replay* it from the functions that they have kept.

    When the script is in the call of version n, _attempt goes through these phases:

        keep     The state becomes version n, unless it came from a recovery and is kept already.
        recover  If the communicator is new, all ranks go to the newest complete version. If that is n - 1,
        replay   the survivors run their previous call, and
        recover  once more, all go to version n: the survivors' own, and what the replacement has just computed.
        perform  The call itself runs. Any failure leads to a new communicator.
    """

    _has_run = False  # in this process

    def __init__(
        self,
        state: State,
        reducer: Reducer,
        checkpoints: Checkpoints | None,
        *,
        name: str,
        on_change: Callable[[Change], object] | None,
        timeout: float | None,
        replacement_timeout: float,
    ) -> None:
        if FixedJob._has_run and finds_group():
            raise InvalidArgument(
                "a job whose ranks can be replaced has one Trainer, since a replacement would join from the script's "
                "first: switch between phases by trainer.steps"
            )
        super().__init__(state, reducer, checkpoints)
        self._name, self._on_change, self._replacement_timeout = name, on_change, replacement_timeout
        self._groups = ProcessGroups(timeout)
        self._kept = Shard(state) if state.model.is_sharded else Replica(state)
        self._recorded_calls = set_up.end()
        self._comm: Comm | None = None  # the group's communicator, from which the process groups were last split
        self._members: list[str] = []  # their names, by rank
        self._position: int | None = None  # the version at which the script's present call began
        self._previous: Call | None = None
        self._replay: Call | None = None  # what this rank runs in place of its present call
        self._is_replaying = self._has_replayed = False  # whether any rank is, or was in the last call
        self._failures = 0
        self._names_seen: set[str] = set()  # of the members in the last round of recovery
        self._stall: Stall | None = None
        self._writers: dict[int, int] = {}  # the member that writes each shard of a checkpoint
        try:
            reducer.attach()
            self._take_seat(timeout)
        except BaseException:
            self.release()
            raise

    def _take_seat(self, timeout: float | None) -> None:
        if self.state.model.device.type == "cuda":  # The groups' first communicators are about to be aborted.
            torch.cuda.synchronize(self.state.model.device)
        has_seat = roster.seat and not roster.seat.member.has_left
        if not roster.seat and not FixedJob._has_run:
            await_founders(self._replacement_timeout)
        self._seat = (
            roster.seat
            if roster.seat and has_seat
            else roster.Seat.open(dist.get_world_size(), self._name, self._replacement_timeout)
        )
        self._seat.rank, self.member = dist.get_rank(), self._seat.member
        self._seat.facts.set_up_limit = self._replacement_timeout
        self.member.evict_when_late(timeout)
        self.member.wait_limit = 2 * self._replacement_timeout + 2 * (timeout or 0) if timeout else None
        if self.member.size < dist.get_world_size() and not finds_group():
            self.member.suspend()
            raise InvalidArgument(
                "the ranks cannot find each other: start them with tutti run, torchrun, srun or mpirun, "
                "or set TUTTI_RENDEZVOUS to a shared directory"
            )
        # A founder's own state counts only if the job has no checkpoint.
        self._must_keep = self._seat.is_founder and not (self.checkpoints and self.checkpoints.steps())

    @property
    def place(self) -> tuple[int, int]:
        assert self._seat.rank is not None
        return self._seat.rank, self._seat.facts.size

    def run(self, call: Call) -> object:
        set_up.end()
        return super().run(call)

    def _recall(self, call: Call) -> object:
        set_up.begin([])  # The others have finished whatever collectives this rank calls until it has caught up.
        return super()._recall(call)

    def close(self) -> None:
        self.run(Call("close"))

    def release(self) -> None:
        set_up.end()
        self._kept.close()
        self._groups.close()
        super().release()

    def abandon(self) -> None:
        self._groups.revoke()
        self._kept.abort_mirroring()

    def _attempt(self, call: Call) -> bool:
        if self._must_keep:
            call.enter(self.state.progress)
            self._position = self.state.progress.version
            self._kept.keep(is_replayed=self._has_replayed and self._replay is None)
            self._must_keep = False
        comm = self.member.begin()
        if comm is not self._comm or self._has_replayed:
            if self._round(comm, lambda: self._recover(comm, call)):
                self.member.apply()
            return False
        current = self._replay or call
        is_performed = [False]
        if not self._round(comm, lambda: is_performed.append(self._perform(comm, current))):
            return False
        if not is_performed[-1]:
            self.member.apply()
            return False
        self.member.apply(lambda: self._commit(current))
        self._has_replayed, self._is_replaying, self._failures = self._is_replaying, False, 0
        if current is call:
            self._previous, self._must_keep = call, True
        return current is call

    def _round(self, comm: Comm, work: Callable[[], object]) -> bool:
        """Reports whether the work has succeeded on all members. If not, the group gets a new communicator."""
        try:
            work()
        except Error as failure:
            if not is_failure(failure):
                raise
            self._failures += 1
            if self._failures >= ATTEMPTS:
                raise
            log.info("tutti: an attempt at step %d has failed: %s", self.state.progress.steps, failure)
            self.abandon()
            fail(comm)
            return self.member.vote(failure)
        return self.member.vote()

    def _perform(self, comm: Comm, call: Call) -> bool:
        """With a snapshot to go back to, the state changes before the vote, so that a GPU need not wait for that."""
        if not self._check_in(comm, call):
            return False
        self._kept.begin_mirroring()
        if call.kind in ("step", "evaluate"):
            with self._groups.deferring_failures():
                self._compute(comm, call)
                if self._kept.can_undo and not self._groups.has_failed():
                    self._kept.wait_until_kept()
                    call.apply()
        self._kept.finish_mirroring()
        if isinstance(call, Step):
            set_up.check_loss(call.loss())
        return True

    def _compute(self, comm: Comm, call: Call) -> None:
        try:
            call.compute(comm, *self.place)
        except Exception as error:
            is_in_model = not is_failure(error)  # The model's collectives defer their failures.
            if is_in_model and self._groups.has_failed() and not self.state.model.recover_from_exception():
                raise Unrecoverable(
                    "a rank has failed, and then an exception has left FSDP2 unable to go on"
                ) from error
            raise

    def _commit(self, call: Call) -> None:
        if not self._kept.can_undo:
            call.apply()
        elif call.kind == "step" and not self.state.progress.has_stepped:
            drift.check_scalers(self.state)
        call.commit(self.state.progress)

    def _shards_to_write(self, comm: Comm) -> dict[int, Image]:
        shard = self.state.model.shard
        return {shard: self.state.capture()} if self._writers[shard] == comm.rank else {}

    def _recover(self, comm: Comm, call: Call) -> None:
        """Runs one round, which waits for missing ranks, lets newcomers take their numbers, or restores the state."""
        if comm is not self._comm:
            self.abandon()
        stall = self._stall = self._stall or Stall(self._kept, self.checkpoints, self._replacement_timeout)
        statuses: list[Status] = gather_objects(comm, self._status(comm, stall))
        if (names := {each.name for each in statuses}) != self._names_seen:
            self._names_seen, self._failures = names, 0
        is_valid = self._check(statuses, comm.rank)
        self._seat.facts.check_are_replaceable(statuses)
        if comm.size < self._seat.facts.size or not is_valid:
            stall.wait(comm, statuses, self._seat.facts.size, self.state.model.shards, self.is_stopping)
        elif all(each.rank is not None for each in statuses):
            if comm is not self._comm:
                self._rebuild(comm, statuses)
            self._restore(comm, statuses, call)
            self._comm, self._has_replayed, self._stall = comm, False, None
            self._report(statuses, stall.seconds())

    def _status(self, comm: Comm, stall: Stall) -> Status:
        status, checkpoints, model = self._seat.status(self._name), self.checkpoints, self.state.model
        described = [(model.names[id(each)], each.dtype, tuple(each.shape)) for each in model.parameters]
        status.fingerprint = zlib.crc32(repr((described, model.shards, checkpoints is None)).encode())
        status.options = self.reducer.options
        status.shard, status.copies, status.groups = model.shard, self._kept.copies(), self._groups.keys()
        status.position, status.can_replay = self._position, self._previous is not None
        status.random = secrets.randbits(62)
        if self._seat.is_founder and not self._members:
            status.recorded_calls = self._recorded_calls
        if checkpoints:
            status.is_writing = checkpoints.is_writing()
            status.checkpoint = max(checkpoints.steps(), default=None) if comm.rank == 0 else None
            status.wants_checkpoint = self.is_stopping or stall.wants_checkpoint()
        return status

    def _check(self, statuses: list[Status], member: int) -> bool:
        """Reports whether all members belong to the job. One that does not raises, and so leaves."""
        own, ranked = statuses[member], [each for each in statuses if each.rank is not None]
        if own.options != ranked[0].options:
            raise InvalidArgument(f"this job trains with {ranked[0].options}, and this rank has {own.options}")
        if own.fingerprint != ranked[0].fingerprint:
            raise InvalidArgument("this rank's model differs from the other ranks', or only some have a checkpoint_dir")
        are_alike = len({(each.fingerprint, each.options) for each in ranked}) == 1
        return roster.check_rank_is_free(statuses, member) and are_alike

    def _rebuild(self, comm: Comm, statuses: list[Status]) -> None:
        facts = self._seat.facts
        if self.checkpoints and all(each.recorded_calls is not None for each in statuses):
            self.checkpoints.check_is_shared(comm, statuses[0].random)
        facts.has_started = FixedJob._has_run = True
        for each in statuses:
            if each.rank is not None and each.recorded_calls is not None:
                facts.recorded_calls[each.rank] = each.recorded_calls
        self._groups.rebuild(comm, statuses)
        self._kept.rebuild(comm, statuses)
        reshard_all()
        self.state.model.restart()
        self._writers = {each.shard: member for member, each in reversed(list(enumerate(statuses)))}

    def _restore(self, comm: Comm, statuses: list[Status], call: Call) -> None:
        plan = recovery.plan(statuses, self.state.model.shards)
        self._replay, self._is_replaying = None, False
        self.reducer.drop_residuals()
        steps_before = self.state.progress.steps
        if plan is None:
            self._restore_from_checkpoint(statuses)
        else:
            self._kept.restore(comm, statuses, plan)
            self._is_replaying = any(map(plan.is_replayed_by, statuses))
            if plan.is_replayed_by(statuses[comm.rank]):
                self._replay = self._previous
        version = self.state.progress.version
        if self._replay is None and version != self._position:
            self._kept.forget_after(version)
            self._position, self._previous = version, None
            self._follow(self._kept.kept_image())
            if call.kind == "close" and self.state.progress.call == "step":
                raise Unrecoverable(
                    f"the job has gone back from step {steps_before} to {self.state.progress.steps} after its loop "
                    "had ended: start this rank again"
                )

    def _restore_from_checkpoint(self, statuses: list[Status]) -> None:
        step, is_start = statuses[0].checkpoint, all(each.recorded_calls is not None for each in statuses)
        lost = recovery.lost_shards(statuses, self.state.model.shards)
        ranks = sorted(each.rank or 0 for each in statuses if each.shard in lost)
        if step is None:
            raise Unrecoverable(
                f"the state of ranks {ranks} is lost, along with every copy of it, and there is no checkpoint"
            )
        if not is_start and self.member.rank == 0:
            log.warning(
                "tutti: the state of ranks %s is lost, so the job goes back to its checkpoint of step %d", ranks, step
            )
        self._resume(step, is_start)
        self.state.progress.version = recovery.unused_version(statuses)
        self._kept.keep()

    def _report(self, statuses: list[Status], took: float) -> None:
        before, self._members = self._members, [each.name for each in sorted(statuses, key=lambda each: each.rank or 0)]
        joined = [name for name in self._members if name not in before]
        left = [name for name in before if name not in self._members]
        steps = self._steps_of_job
        if left and self.member.rank == 0:
            ranks = [before.index(name) for name in left]
            log.warning("tutti: ranks %s have been replaced, and training goes on from step %d", ranks, steps)
        if self._on_change and before != self._members:
            self._on_change(Change(steps, self._members, joined, left, took))
