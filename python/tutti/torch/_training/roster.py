"""Gives rank numbers to processes that PyTorch's own rendezvous cannot serve, within init_process_group."""

import importlib
import logging
import os
import pickle
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..._comm import Comm
from ..._errors import Error, InvalidArgument, Unrecoverable
from ..._member import Hooks, Member
from .. import _adapter
from . import recovery
from .messages import fail, gather_objects

log = logging.getLogger("tutti")

IDLE_SECONDS = 0.02
"""The pause between the rounds of a group that is waiting."""
WARNING_SECONDS = 30


@dataclass
class Facts:
    """What a newcomer learns of a job as it is admitted."""

    size: int
    has_started: bool = False
    set_up_limit: float | None = None
    """How long the job waits for a replacement to get from init_process_group to its Trainer."""
    recorded_calls: dict[int, list[Any]] = field(default_factory=dict)

    def check_are_replaceable(self, statuses: list[recovery.Status]) -> None:
        """Raises if newcomers are about to replace founders that never handed over the results of their set-up.

        Until the group is full again, such a founder may only be paused, or not yet admitted.
        """
        lost = sorted(set(range(self.size)).difference(self.recorded_calls, (each.rank for each in statuses)))
        if lost and len(statuses) == self.size and any(each.recorded_calls for each in statuses):
            raise Unrecoverable(
                f"ranks {lost} were lost before training began, and a replacement could not repeat the collectives "
                "that the script has called so far: start the job again"
            )

    def save(self) -> bytes:
        return pickle.dumps(self)

    def load(self, data: bytes) -> None:
        facts = pickle.loads(data)
        if not isinstance(facts, Facts):
            raise InvalidArgument(
                "this job trains a plain model, whose workers need no init_process_group: leave that out"
            )
        if facts.size != self.size:
            raise InvalidArgument(f"this job has {facts.size} ranks, and WORLD_SIZE is {self.size} here")
        vars(self).update(vars(facts))


@dataclass
class Seat:
    """A process's membership of a job with a fixed number of ranks."""

    member: Member
    facts: Facts
    rank: int | None = None
    is_founder: bool = True
    world: int = 0
    """The handle of a founder's first communicator for the default process group."""

    @staticmethod
    def open(size: int, name: str = "", wait_limit: float | None = None) -> "Seat":
        facts = Facts(size)
        return Seat(Member(Hooks(facts.save, facts.load), max_size=size, name=name, wait_limit=wait_limit), facts)

    def recorded_calls(self) -> list[Any] | None:
        return None if self.is_founder or self.rank is None else self.facts.recorded_calls.get(self.rank, [])

    def status(self, name: str = "") -> recovery.Status:
        host = os.environ.get("TUTTI_HOST_ID", "").strip()
        return recovery.Status(
            name or f"{host or socket.gethostname()}/{os.getpid()}",
            host or Path("/proc/sys/kernel/random/boot_id").read_text(),  # Containers on one machine share this.
            self.rank,
            local_rank=_number("LOCAL_RANK", os.environ.get("LOCAL_RANK")) or 0,
        )


seat: Seat | None = None
"""It is set if this process has got its rank from take_seat."""


def take_seat(wanted_rank: str | None, world_size: str | None) -> tuple[dist.Store, int, int]:
    """Waits, perhaps as a spare, until the job has all of its ranks. It returns what PyTorch's rendezvous would."""
    global seat
    size, wanted = _number("WORLD_SIZE", world_size), _number("RANK", wanted_rank)
    if not size:
        raise InvalidArgument("set WORLD_SIZE to the number of ranks that the job has")
    # A spare does now what would otherwise delay the job.
    _adapter.load()
    for module in "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint":
        importlib.import_module(module)
    seat = None
    taken = Seat.open(size)
    warn_at = time.monotonic() + WARNING_SECONDS
    try:
        while taken.rank is None:
            comm = taken.member.begin()
            if comm.size < size and time.monotonic() > warn_at:
                warn_at += WARNING_SECONDS
                log.warning("tutti: init_process_group is waiting, with %d of %d ranks", comm.size, size)
            _ask_for_rank(taken, comm, wanted)
    except BaseException:
        taken.member.suspend()
        raise
    taken.member.evict_when_late(taken.facts.set_up_limit)
    seat = taken
    os.environ["RANK"] = str(taken.rank)
    return dist.HashStore(), taken.rank, size


def _ask_for_rank(seat: Seat, comm: Comm, wanted: int | None) -> None:
    """Runs one round, in which the members that have a Trainer are looking for their replacements."""
    status, rank, world = seat.status(), None, None
    status.wanted_rank = wanted
    try:
        statuses = gather_objects(comm, status)
        if comm.size < seat.facts.size:
            time.sleep(IDLE_SECONDS)
        else:
            rank = recovery.assign_ranks(statuses, comm.size)[comm.rank]
            seat.is_founder = not seat.facts.has_started and all(each.rank is None for each in statuses)
            world = comm.split(0, rank) if seat.is_founder else None
    except Error as failure:
        fail(comm)
        seat.member.vote(failure)
        return
    if seat.member.vote():
        seat.member.apply()
        seat.rank, seat.world = rank, world._handle.value or 0 if world else 0
    elif world:
        world.abort()


def check_rank_is_free(statuses: list[recovery.Status], member: int) -> bool:
    """Reports whether all ranks differ. Of two members with one rank, the later raises."""
    ranks = [each.rank for each in statuses]
    if ranks[member] in ranks[:member]:
        raise Unrecoverable(f"this worker was evicted, and another has taken its place as rank {ranks[member]}")
    numbered = [rank for rank in ranks if rank is not None]
    return len(set(numbered)) == len(numbered)


def _number(name: str, text: str | None) -> int | None:
    if not text or not text.strip():
        return None
    if not text.strip().isdecimal():
        raise InvalidArgument(f"{name} is {text!r}, and must be a whole number")
    return int(text)
