"""What an engine tells others about its cache."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from .._errors import Error

VERSION = 1
"""Of the manifest, the ticket and the notes between schedulers."""


class Refused(Error):
    """The other engine's blocks cannot be used."""


@dataclass(frozen=True)
class Part:
    """Layers that have the same shape and share a table of blocks. Each rank has a region for them."""

    group: int
    """Which of a request's tables of blocks they use."""
    heads: int
    """How many each rank has."""
    shards: int
    """How many different slices of the heads there are. If there are more ranks, neighbours have the same slice."""
    handles: list[str]
    """Of the regions, by rank."""


def of_all_ranks(ranks: list[list[Part]]) -> list[Part]:
    """Joins the parts of each rank, which have only its own handles."""
    return [replace(same[0], handles=[part.handles[0] for part in same]) for same in zip(*ranks, strict=True)]


@dataclass(frozen=True)
class Manifest:
    engine: str
    """Tells this run of the engine from all others."""
    facts: dict[str, str]
    """All that two engines must have in common for the blocks of one to be right in the other."""
    parts: list[Part]

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **asdict(self)}).encode()

    @classmethod
    def decode(cls, data: bytes | bytearray) -> "Manifest":
        fields = json.loads(data)
        if fields["version"] != VERSION:
            raise Refused(f"the prefill engine's connector has version {fields['version']}, and this one {VERSION}")
        return cls(fields["engine"], fields["facts"], [Part(**part) for part in fields["parts"]])

    def check_source(self, prefill: "Manifest") -> None:
        """Refuses a prefill engine whose blocks would be wrong in this one."""
        differences = [
            f"{name} is {prefill.facts.get(name)} there and {self.facts.get(name)} here"
            for name in self.facts | prefill.facts
            if prefill.facts.get(name) != self.facts.get(name)
        ]
        if differences:
            raise Refused("the prefill engine differs from this one: " + "; ".join(differences))


class Read(NamedTuple):
    """Some heads that a rank reads from one rank of the other engine."""

    rank: int
    src_head: int
    dst_head: int
    heads: int


def reads(rank: int, ranks: int, dst: Part, src: Part) -> Iterator[Read]:
    """Yields the reads that give one of some ranks all its heads.

    Where several ranks of the other engine have a head, the readers are spread over them.
    """
    first = rank // (ranks // dst.shards) * dst.heads
    end, replicas = first + dst.heads, len(src.handles) // src.shards
    for shard in range(first // src.heads, (end - 1) // src.heads + 1):
        start, stop = max(first, shard * src.heads), min(end, (shard + 1) * src.heads)
        yield Read(shard * replicas + rank % replicas, start - shard * src.heads, start - first, stop - start)
