"""The scheduler's part in a prefill engine: it offers a prompt's blocks, and takes them back."""

from dataclasses import dataclass, field

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request, RequestStatus

from .._handoff.control import Message
from .._handoff.ticket import Ticket, grant_name
from .._handoff.worker import Orders, Tables
from ._metrics import Stats
from ._prompts import prompt_bytes

# vLLM sends the samples of a request to its engines one straight after another, so their claims come well within this.
_GRACE = 2.0


@dataclass
class _Offer:
    request: str
    grant: str
    blocks: Tables
    """With the null block in the place of those that have left a sliding window."""
    pinned: list[KVCacheBlock]
    """Those that vLLM could free while the request goes on, because a window slides past them."""
    claimed: bool = False
    claimants: set[str] = field(default_factory=set)
    """The decode engines that still need it."""
    outcome: str = "expired"


class Prefill:
    def __init__(self, manager: KVCacheManager, lease: float, stats: Stats) -> None:
        self._manager, self._lease, self._stats = manager, lease, stats
        self._computing: dict[str, Request] = {}  # The requests that a decode engine will go on with.
        self._unsent: dict[str, _Offer] = {}  # By request. Their tickets have not left.
        self._sent: dict[str, _Offer] = {}  # By request. vLLM keeps their blocks until the workers have revoked them.
        self._open: dict[str, _Offer] = {}  # By grant. Those of the sent that are not being revoked.

    def admit(self, request: Request) -> None:
        self._computing[request.request_id] = request

    def plan(self, step: SchedulerOutput, orders: Orders) -> None:
        """Offers the prompts that a step completes."""
        for request_id in step.preempted_req_ids or ():
            self._withdraw(request_id, orders)
        for request_id, scheduled in step.num_scheduled_tokens.items():
            request = self._computing.get(request_id)
            if request is None or request_id in self._unsent or request.num_prompt_tokens < 2:
                continue
            if request.num_computed_tokens + scheduled >= request.num_prompt_tokens:
                offer = self._unsent[request_id] = self._offer(request)
                null = self._manager.block_pool.null_block.block_id
                orders.grants[offer.grant] = [[block for block in table if block != null] for table in offer.blocks]

    def _offer(self, request: Request) -> _Offer:
        tokens, pool = request.num_prompt_tokens - 1, self._manager.block_pool
        blocks, pinned = [], []
        tables = self._manager.get_blocks(request.request_id).blocks
        for group, table in zip(self._manager.coordinator.single_type_managers, tables, strict=True):
            skipped = group.get_num_skipped_tokens(tokens) // group.block_size
            needed = table[skipped : -(-tokens // group.block_size)]
            blocks.append([pool.null_block.block_id] * skipped + [block.block_id for block in needed])
            if not isinstance(group, FullAttentionManager):
                pinned += needed
        pool.touch(pinned)
        return _Offer(request.request_id, grant_name(prompt_bytes(request), blocks), blocks, pinned)

    def _withdraw(self, request_id: str, orders: Orders) -> None:
        """Takes back an offer whose ticket has not left. Nobody knows its grant, so its blocks are free at once."""
        if offer := self._unsent.pop(request_id, None):
            if orders.grants.pop(offer.grant, None) is None:
                orders.revocations.add(offer.grant)
            self._manager.block_pool.free_blocks(offer.pinned)

    def finish(self, request: Request, orders: Orders, engine: str, address: str) -> Ticket | None:
        """Returns the ticket of a request that has finished, if its blocks are now held for a decode engine."""
        self._computing.pop(request.request_id, None)
        offer = self._unsent.get(request.request_id)
        answered = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        if offer is None or not answered or not self._still_has(offer):
            self._withdraw(request.request_id, orders)
            return None
        self._sent[offer.request] = self._open[offer.grant] = self._unsent.pop(offer.request)
        orders.sent[offer.grant], orders.leases[offer.grant] = offer.request, self._lease
        self._stats.set_held(len(self._sent))
        return Ticket(engine, address, offer.grant, offer.blocks)

    def _still_has(self, offer: _Offer) -> bool:
        """Reports whether the offered blocks are still the request's, or pinned."""
        held = {block for table in self._manager.get_block_ids(offer.request) for block in table}
        held |= {block.block_id for block in (*offer.pinned, self._manager.block_pool.null_block)}
        return all(held.issuperset(table) for table in offer.blocks)

    def hear(self, message: Message, orders: Orders) -> None:
        grants = message.grants
        if message.verb == "gone":
            grants = [grant for grant, offer in self._open.items() if message.peer in offer.claimants]
        for offer in filter(None, map(self._open.get, grants)):
            if message.verb == "claim":
                self._claim(offer, message.peer, orders)
                continue
            offer.claimants.discard(message.peer)
            if offer.claimants:
                continue
            offer.outcome = "decoder_gone" if message.verb == "gone" else "released"
            if message.verb == "leave":
                orders.leases[offer.grant] = min(_GRACE, self._lease)
            else:
                del self._open[offer.grant]
                orders.revocations.add(offer.grant)

    def _claim(self, offer: _Offer, peer: str, orders: Orders) -> None:
        if not offer.claimed:
            self._stats.count("claims")
        offer.claimed, offer.outcome = True, "expired"
        offer.claimants.add(peer)
        orders.leases[offer.grant] = self._lease

    def freed(self, request_id: str) -> None:
        """Follows the revocation of a request's grant on all ranks."""
        if offer := self._sent.pop(request_id, None):
            self._open.pop(offer.grant, None)
            self._manager.block_pool.free_blocks(offer.pinned)
            self._stats.count(f"handoffs {offer.outcome}")
            self._stats.set_held(len(self._sent))
