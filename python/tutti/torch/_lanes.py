"""The communicators of one process group.

That for CPU tensors is made with the group. Those for CUDA tensors are made on first use, when the rank has chosen
its GPU: one for collectives, and one for the messages of each pair, since the other ranks take no part in those.
"""

import atexit
import contextlib
import os
import time
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from .._comm import Comm, init, join, new_id
from .._errors import Error, InvalidArgument, PeerError, Timeout
from .._ops import barrier, recv, send
from ._threads import Job, Worker, interrupts
from ._work import Lane, renumbered

GROUP_TAG, PAIR_TAG = 2**31 - 1, 2**31 - 2
"""These carry IDs, and are not the program's to use."""


def _meet(store: dist.Store, size: int, rank: int, timeout: float) -> Comm:
    """Makes the first communicator. The store may outlive it, so the ID is taken out again."""
    if rank == 0:
        store.set("id", (made := new_id()).hex())
        try:
            comm = init(made, size, rank, timeout=timeout)
        finally:
            store.delete_key("id")
    else:
        comm = _follow(store, size, rank, timeout)
    comm.do(barrier(), timeout=timeout)
    return comm


def _follow(store: dist.Store, size: int, rank: int, timeout: float) -> Comm:
    deadline, tried, pause = time.monotonic() + timeout, None, 0.001
    failure: Error = Timeout(f"rank 0 has not come within {timeout} s")
    while (left := deadline - time.monotonic()) > 0:
        if (found := store.compare_set("id", "none", "none")) in (tried, b"none"):
            time.sleep(pause := min(1.2 * pause, 0.2))
            continue
        try:
            return init(bytes.fromhex((tried := found).decode()), size, rank, timeout=left)
        except Error as error:
            if type(error) is not Error or "invalid usage" in str(error):
                raise
            warnings.warn(f"waiting for another ID, in case an earlier attempt left this one: {error}", stacklevel=1)
            failure = error
    raise failure


class Lanes:
    def __init__(self, store: dist.Store, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self.timeout, self._ranks = timeout, ranks
        self._host = _meet(store, len(ranks), rank, timeout)
        self._on_cpu = Lane(ranks, self._host)
        self._on_gpu: dict[int | None, Lane] = {}
        self._device: torch.device | None = None
        self._finisher = Worker()
        self._process = os.getpid()
        interrupts.listen()
        atexit.register(self.close)

    def choose(self, device: torch.device | None, peer: int | None) -> Lane:
        """Returns the lane for a collective, or for a message of a peer's."""
        if device is None or device.type == "cpu":
            return self._on_cpu
        if self._device not in (None, device):
            raise InvalidArgument(f"a rank has one GPU in a group, and this one has used {self._device}, not {device}")
        self._device = device
        if peer not in self._on_gpu:
            members = list(range(self._host.size)) if peer is None else sorted({self._host.rank, peer})
            tag = GROUP_TAG if peer is None else PAIR_TAG
            lane = Lane([self._ranks[member] for member in members], lambda: self._connect(members, tag, device.index))
            self._on_gpu.setdefault(peer, lane)
        return self._on_gpu[peer]

    def _connect(self, members: list[int], tag: int, device: int) -> Comm:
        host = self._host
        try:
            if host.rank == members[0]:
                id = bytearray(new_id())
                host.do(*(send(id, member, tag) for member in members[1:]), timeout=self.timeout)
            else:
                host.do(recv(id := bytearray(128), members[0], tag), timeout=self.timeout)
            return join(bytes(id), len(members), members.index(host.rank), device, self.timeout, host)
        except PeerError as error:
            raise renumbered(error, self._ranks) from None

    def in_order(self, job: Job, then: Job) -> None:
        self._finisher.add(job, then)

    def by_itself(self, job: Job, then: Job) -> None:
        """Is for a wait that must hold up no other."""

        def both() -> None:
            job()
            then()

        self._finisher.spawn(both)

    def drain(self) -> None:
        self._on_cpu.drain()
        if None in self._on_gpu:
            self._on_gpu[None].drain()

    def close(self, end: Callable[[Comm], None] = Comm.close) -> None:
        if os.getpid() != self._process:
            return
        atexit.unregister(self.close)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._finisher.close)
            for lane in self._on_gpu.values():
                afterwards.callback(lane.close, end)
            self._on_cpu.close(end)  # first, since that ends what the others may be waiting for
