"""vLLM's interface. It makes one connector in the scheduler and one in each worker, and tutti._handoff links them."""

import contextlib
import dataclasses
import uuid
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._errors import Error
from .._handoff.control import Control
from .._handoff.manifest import Manifest, Part, of_all_ranks
from .._handoff.worker import Orders, Worker
from ..transfer import Agent
from ._cache import describe
from ._decode import Decode
from ._metrics import Metrics, Stats
from ._options import check_supported, options_of
from ._prefill import Prefill

_log = init_logger("vllm.tutti")  # vLLM's handlers and levels apply only below its own name.


class _Step(Orders, KVConnectorMetadata):
    pass


@dataclasses.dataclass
class _Rank(KVConnectorHandshakeMetadata):
    facts: dict[str, str]
    parts: list[Part]


class TuttiConnector(KVConnectorBase_V1, SupportsHMA):
    """Has a decode engine pull the blocks of a prompt from the prefill engine that computed them."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_supported(vllm_config, kv_cache_config)
        self._options, self._stats = options_of(vllm_config), Stats()
        self._agent, self._ranks = Agent(), vllm_config.parallel_config.tensor_parallel_size
        self._orders = _Step()  # The scheduler's, for the next step.
        self._received = 0  # The bytes that a worker has counted so far.

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        # A rank's heads are then one piece of each block. MLA has only one head.
        return None if vllm_config.model_config is None or vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    def get_kv_connector_stats(self) -> Stats | None:
        return self._stats.take()

    def shutdown(self) -> None:
        with contextlib.suppress(Error):  # A peer that did not answer changes nothing here.
            self._agent.close()

    # In a worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        layers, facts = describe(self._vllm_config, self._kv_cache_config, kv_caches)
        rank = get_tensor_model_parallel_rank()
        self._worker = Worker(self._agent, rank, self._ranks, layers, _log)
        self._rank = _Rank({"the model": repr(self._options.model), **facts}, self._worker.parts)

    def get_handshake_metadata(self) -> _Rank:
        return self._rank

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.carry_out(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        self._worker.cancel(finished_req_ids)
        results = self._worker.results()
        if results.loaded:
            received = self._agent.stats().bytes_received
            self._stats.count("received_bytes", received - self._received)
            self._received = received
        return KVConnectorTransferResults(results.freed, results.loaded, results.failed)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, because a request runs only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any) -> None:
        """Does nothing, because the decode engine reads the cache in place."""

    def wait_for_save(self) -> None:
        """Does nothing, because nothing is saved."""

    # In the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Rank]) -> None:
        if hasattr(self, "_control"):
            return  # vLLM repeats this after a pause, in which the cache has stayed where it was.
        ranks = [metadata[rank] for rank in range(len(metadata))]
        self._engine = f"{self._kv_transfer_config.engine_id}-{uuid.uuid4().hex}"  # The user's may outlive a restart.
        manifest = Manifest(self._engine, ranks[0].facts, of_all_ranks([rank.parts for rank in ranks]))
        self._control = Control(self._agent, manifest)
        block_sizes = [group.block_size for group in self._kv_cache_config.kv_cache_groups]
        self._decode = Decode(self._control, manifest, block_sizes, self._options.lease, self._stats, _log)
        self._prefill = Prefill(self._kv_cache_manager, self._options.lease, self._stats)
        _log.info("tutti: the connector listens at %s", self._agent.address)

    def on_new_request(self, request: Request) -> None:
        params, config = request.kv_transfer_params, self._kv_transfer_config
        if not isinstance(params, dict):
            return
        # vLLM orders its reuse of blocks with respect to transfers only as far as the role needs.
        if params.get("do_remote_prefill"):
            if config.is_kv_consumer:
                self._decode.admit(request, params)
            else:
                _log.warning_once("tutti: a kv_producer got a request to decode, and computes its prompt again")
        elif params.get("do_remote_decode"):
            if config.is_kv_producer:
                self._prefill.admit(request)
            else:
                _log.warning_once("tutti: a kv_consumer got a request to prefill, and offers no blocks")

    def may_load_async(self, request: Request) -> bool:
        return self._decode.may_load(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._decode.loadable(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        self._decode.load(request, blocks, num_external_tokens, self._orders)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> _Step:
        orders, self._orders = self._orders, _Step()
        for message in self._control.messages():
            self._prefill.hear(message, orders)
        self._prefill.plan(scheduler_output, orders)
        self._decode.renew()
        return orders

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for request in connector_output.finished_sending or ():
            self._prefill.freed(request)
        for request in connector_output.finished_recving or ():
            self._decode.loaded(request, request in connector_output.failed_recving)

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        self._decode.finish(request)
        ticket = self._prefill.finish(request, self._orders, self._engine, self._agent.address)
        if ticket is None:
            return False, None
        return True, ticket.params(request.request_id, request.num_prompt_tokens - 1, self._ranks)

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, block_ids)


# MultiConnector finds the class of a child's statistics by its name alone.
with contextlib.suppress(ValueError):  # The program has registered it.
    KVConnectorFactory.register_connector(TuttiConnector.__name__, __name__, TuttiConnector.__name__)
