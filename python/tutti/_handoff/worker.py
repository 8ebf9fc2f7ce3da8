"""One rank's end of the hand-over. Only one thread may use it at a time, and no call waits for another process."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import Error
from .._request import Request, poll
from ..transfer import Agent, Blocks, Handle, Region
from .manifest import Part, reads

Tables = list[list[int]]
"""A list of blocks for each group."""


class Layers(NamedTuple):
    """The tensors of one Part on one rank."""

    group: int
    shards: int
    tensors: Sequence[Any]
    head_axis: int


class Load(NamedTuple):
    request: str
    grant: str
    source: list[Part]
    dst: Tables
    src: Tables


@dataclass
class Orders:
    """What the scheduler asks of every worker in one step. They are carried out in this order."""

    grants: dict[str, Tables] = field(default_factory=dict)
    """By name."""
    sent: dict[str, str] = field(default_factory=dict)
    """The requests of the grants whose tickets have left, by the grant's name."""
    leases: dict[str, float] = field(default_factory=dict)
    """For how many seconds from now some grants are to last."""
    revocations: set[str] = field(default_factory=set)
    loads: list[Load] = field(default_factory=list)
    refusals: set[str] = field(default_factory=set)
    """The requests whose loads have failed before they began."""


@dataclass
class Results:
    """The requests for which something has ended."""

    freed: set[str] = field(default_factory=set)
    """No peer can read their blocks any more."""
    loaded: set[str] = field(default_factory=set)
    """Nothing writes their blocks any more."""
    failed: set[str] = field(default_factory=set)
    """Those of the loaded whose blocks must not be used."""


class Worker:
    def __init__(self, agent: Agent, rank: int, ranks: int, cache: Iterable[Layers], log: logging.Logger) -> None:
        self._agent, self._rank, self._ranks, self._log = agent, rank, ranks, log
        self.parts: list[Part] = []
        """They have only this rank's handles."""
        self._regions: list[Region] = []
        for index, layers in enumerate(cache):
            region = self._agent.register_cache(f"kv {index}", layers.tensors, head_axis=layers.head_axis)
            self._regions.append(region)
            self.parts.append(Part(layers.group, region.handle.layout.heads, layers.shards, [region.handle.text]))

        self._sent: dict[str, str] = {}  # As in Orders.sent.
        self._pulls: dict[str, set[Request]] = {}  # Those that have not ended, by request.
        self._request_of: dict[Request, str] = {}
        self._failing: set[str] = set()
        self._results = Results()

    def carry_out(self, orders: Orders) -> None:
        for name, tables in orders.grants.items():
            for region, part in zip(self._regions, self.parts, strict=True):
                region.grant("read_only", tables[part.group], name=name)
        self._sent |= orders.sent
        for name, seconds in orders.leases.items():
            for region in self._regions:
                with contextlib.suppress(Error):  # It has expired, and the event is still to be read.
                    region.renew(name, seconds)
        for name in orders.revocations:
            self._revoke(name)
        for load in orders.loads:
            self._start(load)
        self._results.loaded |= orders.refusals
        self._results.failed |= orders.refusals

    def cancel(self, requests: Iterable[str]) -> None:
        """Ends the loads of those requests that have one. They appear in the results like any other."""
        for request in requests:
            if request in self._pulls:
                self._fail(request)

    def results(self) -> Results:
        """Returns what has ended since the last call."""
        while event := self._agent.next_event(0):
            if event.grant is not None:
                self._revoke(event.grant)
        for pull in poll(self._request_of):
            request = self._request_of.pop(pull)
            self._pulls[request].remove(pull)
            if pull.error and request not in self._failing:
                self._log.warning("tutti: the load of request %r has failed: %s", request, pull.error)
                self._fail(request)
            self._end_if_idle(request)
        results, self._results = self._results, Results()
        return results

    def _revoke(self, name: str) -> None:
        for region in self._regions:
            region.revoke(name)
        if name in self._sent:
            self._results.freed.add(self._sent.pop(name))

    def _start(self, load: Load) -> None:
        pulls = self._pulls[load.request] = set()
        for region, own, theirs in zip(self._regions, self.parts, load.source, strict=True):
            dst, src = load.dst[own.group], load.src[own.group]
            for read in reads(self._rank, self._ranks, own, theirs) if dst else ():
                handle = Handle(theirs.handles[read.rank]).named(load.grant)
                blocks = Blocks(dst, src, dst_head=read.dst_head, src_head=read.src_head, heads=read.heads)
                pulls.add(self._agent.pull(region, handle, blocks, after=self._agent.start_link(handle.peer)))
        self._request_of |= dict.fromkeys(pulls, load.request)
        self._end_if_idle(load.request)

    def _fail(self, request: str) -> None:
        self._failing.add(request)
        for pull in self._pulls[request]:
            pull.cancel()

    def _end_if_idle(self, request: str) -> None:
        if self._pulls[request]:
            return
        del self._pulls[request]
        self._results.loaded.add(request)
        if request in self._failing:
            self._failing.remove(request)
            self._results.failed.add(request)
