"""The scheduler's part in a decode engine: it claims a request's blocks, has them loaded, and releases them."""

import collections
import logging
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request, RequestStatus

from .._errors import Error
from .._handoff.control import Control
from .._handoff.manifest import Manifest, Refused
from .._handoff.ticket import Ticket
from .._handoff.worker import Load, Orders, Tables
from ._metrics import Stats
from ._prompts import prompt_bytes

_CLAIMS_IN_A_LEASE = 6
_SAMPLE = re.compile(r"\d+_")  # vLLM begins the ID of each of a request's n samples with its index.


@dataclass
class _Claim:
    """A request that came with a ticket, until its load has ended or proved needless."""

    ticket: Ticket | None
    """None if the request's parameters are no ticket."""
    source: Future[Manifest] | None
    """None if the ticket is for another prompt, or is this engine's own. The request then loads nothing."""
    shared: bool = False
    """Other requests may have the same ticket."""
    cached_tokens: int = 0
    began: float | None = None
    """When its load was ordered."""
    blocks: int = 0
    aborted: bool = False


class Decode:
    def __init__(
        self, control: Control, own: Manifest, block_sizes: list[int], lease: float, stats: Stats, log: logging.Logger
    ) -> None:
        self._control, self._own, self._block_sizes = control, own, block_sizes
        self._interval, self._stats, self._log = lease / _CLAIMS_IN_A_LEASE, stats, log
        self._claims: dict[str, _Claim] = {}  # By request.
        self._holders: collections.Counter[str] = collections.Counter()  # The number of claims, by grant.
        self._renew_at = 0.0

    def admit(self, request: Request, params: dict[str, Any]) -> None:
        try:
            ticket = Ticket.parse(params)
        except Refused as error:
            self._claims[request.request_id] = _Claim(None, _failed(error))
            return
        # The prompts of a list all come with the ticket of one, and a rejected request's comes with a made-up prompt.
        fits = ticket.is_for(prompt_bytes(request))
        needed = fits and ticket.engine != self._own.engine
        source = self._control.handshake(ticket.address, ticket.engine) if needed else None
        self._claims[request.request_id] = _Claim(ticket, source, not fits or bool(_SAMPLE.match(request.request_id)))
        self._holders[ticket.grant] += 1
        self._control.tell(ticket.address, ticket.engine, "claim", [ticket.grant])

    def may_load(self, request: Request) -> bool:
        claim = self._claims.get(request.request_id)
        return claim is not None and claim.source is not None and claim.began is None

    def loadable(self, request: Request, cached_tokens: int) -> int | None:
        """Returns how many tokens are to be loaded after those in the prefix cache, or None during the handshake.

        A load that is bound to fail counts too, so that vLLM's policy for failed loads decides what happens.
        """
        claim = self._claims.get(request.request_id)
        if claim is None or claim.source is None or claim.began is not None:
            return 0
        claim.cached_tokens = cached_tokens
        lacking = max(request.num_prompt_tokens - 1 - cached_tokens, 0)
        return lacking if claim.source.done() or not lacking else None

    def load(self, request: Request, blocks: KVCacheBlocks, tokens: int, orders: Orders) -> None:
        """Orders the load of some tokens after those in the prefix cache."""
        claim = self._claims.get(request.request_id)
        if claim is None or claim.began is not None:
            return
        if claim.source is None and claim.ticket and claim.ticket.engine != self._own.engine:
            self._stats.count("foreign_tickets")
            self._log.warning(
                "tutti: request %r has the ticket of another prompt, and computes its own", request.request_id
            )
        if claim.source is None or not tokens:
            self._release(request.request_id)
            return
        claim.began = time.monotonic()
        try:
            source = claim.source.result()
            self._own.check_source(source)
            assert claim.ticket  # Otherwise the source is an error.
            lengths = [-(-(request.num_prompt_tokens - 1) // size) for size in self._block_sizes]
            if [len(table) for table in claim.ticket.blocks] != lengths:
                raise Refused("the remote_block_ids in kv_transfer_params do not fit its prompt")
        except Error as error:
            self._log.warning("tutti: the load of request %r has failed: %s", request.request_id, error)
            orders.refusals.add(request.request_id)
            return
        dst, src = self._lacking(blocks, claim.ticket.blocks, claim.cached_tokens, claim.cached_tokens + tokens)
        claim.blocks = sum(map(len, dst))
        orders.loads.append(Load(request.request_id, claim.ticket.grant, source.parts, dst, src))

    def _lacking(self, own: KVCacheBlocks, theirs: Tables, start: int, end: int) -> tuple[Tables, Tables]:
        """Pairs the blocks that hold some tokens, but for those that have left a sliding window."""
        dst, src = [], []
        for table, their_table, size in zip(own.blocks, theirs, self._block_sizes, strict=True):
            places = [place for place in range(start // size, -(-end // size)) if not table[place].is_null]
            dst.append([table[place].block_id for place in places])
            src.append([their_table[place] for place in places])
        return dst, src

    def loaded(self, request_id: str, failed: bool) -> None:
        """Follows the end of a request's load on all ranks."""
        claim = self._claims.get(request_id)
        if claim is None or claim.began is None:
            return
        self._stats.count("loads " + ("aborted" if claim.aborted else "failed" if failed else "succeeded"))
        if not failed:
            self._stats.count("loaded_blocks", claim.blocks)
            self._stats.time_load(time.monotonic() - claim.began)
        self._release(request_id)

    def finish(self, request: Request) -> None:
        """Follows the end of a request. One that is loading keeps its claim until the workers have stopped."""
        if claim := self._claims.get(request.request_id):
            claim.aborted = request.status == RequestStatus.FINISHED_ABORTED
            if claim.began is None:
                self._release(request.request_id)

    def _release(self, request_id: str) -> None:
        claim = self._claims.pop(request_id)
        if ticket := claim.ticket:
            self._holders[ticket.grant] -= 1
            if not self._holders[ticket.grant]:
                del self._holders[ticket.grant]
                self._control.tell(
                    ticket.address, ticket.engine, "leave" if claim.shared else "release", [ticket.grant]
                )

    def renew(self) -> None:
        """Repeats all claims, if that is due."""
        if (now := time.monotonic()) < self._renew_at:
            return
        self._renew_at = now + self._interval
        grants = collections.defaultdict(list)
        for claim in self._claims.values():
            if claim.ticket:
                grants[claim.ticket.address, claim.ticket.engine].append(claim.ticket.grant)
        for (address, engine), names in grants.items():
            self._control.tell(address, engine, "claim", names)


def _failed(error: Refused) -> Future[Manifest]:
    future = Future[Manifest]()
    future.set_exception(error)
    return future
