"""What the ranks of a job tell each other after a change, and what follows from that. There is no I/O here.

Every rank gets the same list of statuses, in the order of the group's communicator, and draws the same conclusions.
That order has the oldest member first. A *member* below is an index into the list, and a *rank* is PyTorch's number.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Copy(NamedTuple):
    """Says that a member has one shard of the state as it was at the entry of one call."""

    shard: int
    version: int
    steps: int
    is_own: bool
    """The member has it as its own state, and not for another."""
    is_replayed: bool = False
    """It comes from a second run of a step, which may have rounded differently from the run that the others keep."""


@dataclass
class Status:
    name: str
    host: str
    rank: int | None
    """A newcomer has none yet."""
    wanted_rank: int | None = None
    local_rank: int = 0
    shard: int = 0
    fingerprint: int = 0
    """It stands for the model's parameters and whether there is a checkpoint_dir."""
    options: str = ""
    """The choice of quantisation. All ranks must agree on this and on the fingerprint."""
    copies: list[Copy] = field(default_factory=list)
    position: int | None = None
    """The version at which the script's present call began. A replacement has none."""
    can_replay: bool = False
    """The member still has the functions of the call before that."""
    groups: list[Any] = field(default_factory=list)
    recorded_calls: list[Any] | None = None
    """A founder gives these until the job has started."""
    checkpoint: int | None = None
    """The step of the newest checkpoint."""
    wants_checkpoint: bool = False
    is_writing: bool = False
    random: int = 0


def assign_ranks(statuses: Sequence[Status], size: int) -> list[int]:
    """Returns every member's rank. Newcomers get the ranks that they want, or else the vacant ones, host by host."""
    ranks = [each.rank for each in statuses]
    vacant = sorted(set(range(size)).difference(ranks))
    for member, each in enumerate(statuses):
        if each.rank is None and each.wanted_rank in vacant:
            ranks[member] = vacant.pop(vacant.index(each.wanted_rank))
    waiting = [member for member, rank in enumerate(ranks) if rank is None]
    waiting.sort(key=lambda member: (statuses[member].host, statuses[member].local_rank))
    given = dict(zip(waiting, vacant, strict=False))
    return [given[member] if rank is None else rank for member, rank in enumerate(ranks)]


def holders(statuses: Sequence[Status]) -> dict[int, int]:
    """Returns the member that keeps the second copy of each member's shard. It is on another host, if there is one.

    A member needs none if a replica of its shard lies as far away as a holder would.
    """
    by_host: dict[str, list[int]] = defaultdict(list)
    for member in sorted(range(len(statuses)), key=lambda each: statuses[each].rank or 0):
        by_host[statuses[member].host].append(member)
    # On a single host, each process stands for a host.
    places = list(by_host.values()) if len(by_host) > 1 else [[member] for member in by_host.popitem()[1]]
    places_of_shard = defaultdict(set)
    for number, members in enumerate(places):
        for member in members:
            places_of_shard[statuses[member].shard].add(number)
    chosen = {}
    for number, members in enumerate(places if len(places) > 1 else ()):
        others = places[(number + 1) % len(places)]
        for index, member in enumerate(members):
            if len(places_of_shard[statuses[member].shard]) == 1:
                chosen[member] = others[index % len(others)]
    return chosen


class Plan(NamedTuple):
    """The newest version of which every shard is left, and a member that has each shard."""

    version: int
    steps: int
    sources: dict[int, int]

    def transfers(self, statuses: Sequence[Status]) -> list[tuple[int, int]]:
        """Returns a source and a destination for each member that lacks its shard, or has a worse copy than another."""
        pairs = []
        for member, status in enumerate(statuses):
            own = [each for each in self._copies(status, status.shard) if each.is_own]
            source = self.sources[status.shard]
            if not own or own[0].is_replayed and not self._is_replayed(statuses[source], status.shard):
                pairs.append((source, member))
        return pairs

    def corrections(self, statuses: Sequence[Status]) -> list[tuple[int, int]]:
        """Returns a source and a destination for each member that must take what is not sharded from another."""
        is_replayed = [self._is_replayed(statuses[self.sources[each.shard]], each.shard) for each in statuses]
        source = is_replayed.index(False) if False in is_replayed else 0
        return [(source, member) for member, needs in enumerate(is_replayed) if needs and member != source]

    def is_replayed_by(self, status: Status) -> bool:
        return status.can_replay and status.position == self.version + 1

    def _copies(self, status: Status, shard: int) -> list[Copy]:
        return [each for each in status.copies if (each.shard, each.version) == (shard, self.version)]

    def _is_replayed(self, status: Status, shard: int) -> bool:
        return all(each.is_replayed for each in self._copies(status, shard))


def plan(statuses: Sequence[Status], shards: int) -> Plan | None:
    """Returns None if some shard is lost."""
    sources: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    copies = [(copy, member) for member, status in enumerate(statuses) for copy in status.copies]
    for copy, member in sorted(copies, key=lambda each: each[0].is_replayed):
        sources[copy.version, copy.steps].setdefault(copy.shard, member)
    complete = [key for key, found in sources.items() if len(found) == shards]
    return Plan(*max(complete), sources[max(complete)]) if complete else None


def lost_shards(statuses: Sequence[Status], shards: int) -> list[int]:
    """Returns the shards that are missing from the most complete version."""
    found = defaultdict(set)
    for copy in (copy for status in statuses for copy in status.copies):
        found[copy.version].add(copy.shard)
    return sorted(set(range(shards)) - max(found.values(), key=len, default=set()))


def unused_version(statuses: Sequence[Status]) -> int:
    """Returns a version that no earlier state has, even that of an evicted member which is one call ahead."""
    return 2 + max((copy.version for status in statuses for copy in status.copies), default=0)
