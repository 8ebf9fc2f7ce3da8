"""The second copy of each rank's snapshots, which another rank holds."""

import contextlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from torch import Tensor

from ..._comm import Comm
from ..._ops import recv, send
from . import recovery
from .background import Background
from .messages import bytes_of, exchange_objects
from .slab import Address, Slab
from .snapshots import Label, Snapshot

CHANNELS = 4
"""Copies between hosts are striped over this many communicators, because one core's speed limits a TCP connection."""


class Mirror:
    """A holder on the owner's host only opens the owner's memory, which then outlives the owner. Others get the bytes.

    The background thread uses the copies from begin until its future is done, and the program's thread at other times.
    """

    def __init__(self, background: Background) -> None:
        self._background = background
        self._channels: list[Comm] = []  # The first also carries the labels.
        self._holder: int | None = None
        self._owners: list[int] = []  # the members whose copies this one holds
        self._statuses: Sequence[recovery.Status] = ()
        self._held: dict[tuple[int | None, int], Snapshot] = {}  # by the owner's rank and the version's parity
        self._exchange: Future[None] | None = None

    def rebuild(self, comm: Comm, statuses: Sequence[recovery.Status]) -> None:
        self.abort()
        holders = recovery.holders(statuses)
        self._holder, self._statuses = holders.get(comm.rank), statuses
        self._owners = [owner for owner, holder in holders.items() if holder == comm.rank]
        if holders:
            for _ in range(CHANNELS if len({each.host for each in statuses}) > 1 else 1):
                self._channels.append(comm.split(0, comm.rank))

    def begin(self, own: Snapshot) -> None:
        """Exchanges the copies of one version. The background thread has filled the snapshot before it does that."""
        if self._channels:
            self._exchange = self._background.submit(lambda: self._run(own))

    def finish(self) -> None:
        if self._exchange:
            exchange, self._exchange = self._exchange, None
            exchange.result()

    def forget_before(self, version: int) -> None:
        """Frees the copies that were left here for ranks which now have another holder."""
        self._held = {key: each for key, each in self._held.items() if each.label.copy.version >= version}

    def abort(self) -> None:
        for each in self._channels:
            each.abort()
        if self._exchange:
            self._exchange.exception()
        self._channels, self._exchange = [], None

    def all(self) -> list[Snapshot]:
        return [each for each in self._held.values() if each.is_whole()]

    def close(self) -> None:
        self.abort()
        self._held.clear()

    def _run(self, own: Snapshot) -> None:
        comm = self._channels[0]
        holders = [] if self._holder is None else [self._holder]
        offers = exchange_objects(comm, dict.fromkeys(holders, (own.label, own.slab.address)), self._owners)
        held = {owner: self._hold(comm, owner, *offer) for owner, offer in offers.items()}
        lacking = {owner: each for owner, each in held.items() if not each.is_whole()}
        needs = exchange_objects(comm, {owner: owner in lacking for owner in held}, holders)
        self._exchange_payloads(
            outgoing={holder: own.payload() for holder in holders if needs[holder]},
            incoming={owner: each.payload() for owner, each in lacking.items()},
        )
        for each in lacking.values():
            each.slab.token = each.label.token

    def _exchange_payloads(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Waits for every channel even if one fails, so that nothing writes a copy afterwards."""
        count = len(self._channels)
        with contextlib.ExitStack() as waits:
            for index, channel in enumerate(self._channels):
                request = channel.start(
                    *(send(bytes_of(each.tensor_split(count)[index]), peer) for peer, each in outgoing.items()),
                    *(recv(bytes_of(each.tensor_split(count)[index]), peer) for peer, each in incoming.items()),
                )
                waits.callback(request.wait)

    def _hold(self, comm: Comm, owner: int, label: Label, address: Address) -> Snapshot:
        """Returns the copy of a snapshot, whose bytes are still to come unless it is whole."""
        status = self._statuses[owner]
        key = status.rank, label.copy.version % 2
        old = self._held.pop(key, None)
        if old and old.slab.token == label.token:
            slab = old.slab
        elif status.host == self._statuses[comm.rank].host and (shared := Slab.at(address)):
            slab = shared
        elif old and old.slab.is_own and old.slab.size >= label.size:
            slab = old.slab
            slab.token = 0
        else:
            slab = Slab.of_size(label.size)
        self._held[key] = Snapshot(label.as_own(False), slab)
        return self._held[key]
