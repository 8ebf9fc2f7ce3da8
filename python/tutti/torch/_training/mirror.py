"""The second copy of each rank's snapshots, which another rank holds."""

from collections.abc import Sequence
from concurrent.futures import Future

from . import recovery
from .background import Background
from .channels import Channels
from .messages import exchange_objects
from .slab import Address, Slab
from .snapshots import Label, Snapshot


class Mirror:
    """A holder on the owner's host only opens the owner's memory, which then outlives the owner. Others get the bytes.

    The background thread uses the copies from begin until its future is done, and the program's thread at other times.
    """

    def __init__(self, background: Background, channels: Channels) -> None:
        self._background, self._channels = background, channels
        self._holder: int | None = None
        self._owners: list[int] = []  # the members whose copies this one holds
        self._statuses: Sequence[recovery.Status] = ()
        self._held: dict[tuple[int | None, int], Snapshot] = {}  # by the owner's rank and the version's parity
        self._exchange: Future[None] | None = None

    def rebuild(self, member: int, statuses: Sequence[recovery.Status]) -> None:
        holders = recovery.holders(statuses)
        self._holder, self._statuses = holders.get(member), statuses
        self._owners = [owner for owner, holder in holders.items() if holder == member]

    def begin(self, own: Snapshot) -> None:
        """Exchanges the copies of one version. The background thread has filled the snapshot before it does that."""
        if self._holder is not None or self._owners:
            self._exchange = self._background.submit(lambda: self._run(own))

    def finish(self) -> None:
        if self._exchange:
            exchange, self._exchange = self._exchange, None
            exchange.result()

    def forget_before(self, version: int) -> None:
        """Frees the copies that were left here for ranks which now have another holder."""
        self._held = {key: each for key, each in self._held.items() if each.label.copy.version >= version}

    def abort(self) -> None:
        self._channels.abort()
        if self._exchange:
            self._exchange.exception()
        self._exchange = None

    def all(self) -> list[Snapshot]:
        return [each for each in self._held.values() if each.is_whole()]

    def close(self) -> None:
        self.abort()
        self._held.clear()

    def _run(self, own: Snapshot) -> None:
        comm = self._channels.first
        holders = [] if self._holder is None else [self._holder]
        offers = exchange_objects(comm, dict.fromkeys(holders, (own.label, own.slab.address)), self._owners)
        held = {owner: self._hold(owner, *offer) for owner, offer in offers.items()}
        lacking = {owner: each for owner, each in held.items() if not each.is_whole()}
        needs = exchange_objects(comm, {owner: owner in lacking for owner in held}, holders)
        self._channels.exchange(
            outgoing={holder: own.payload() for holder in holders if needs[holder]},
            incoming={owner: each.payload() for owner, each in lacking.items()},
        )
        for each in lacking.values():
            each.slab.token = each.label.token

    def _hold(self, owner: int, label: Label, address: Address) -> Snapshot:
        """Returns the copy of a snapshot, whose bytes are still to come unless it is whole."""
        status = self._statuses[owner]
        key = status.rank, label.copy.version % 2
        old = self._held.pop(key, None)
        if old and old.slab.token == label.token:
            slab = old.slab
        elif status.host == self._statuses[self._channels.first.rank].host and (shared := Slab.at(address)):
            slab = shared
        elif old and old.slab.is_own and old.slab.size >= label.size:
            slab = old.slab
            slab.token = 0
        else:
            slab = Slab.of_size(label.size)
        self._held[key] = Snapshot(label.as_own(False), slab)
        return self._held[key]
