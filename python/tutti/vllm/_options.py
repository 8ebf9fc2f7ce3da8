"""The connector's settings, and its checks of vLLM's."""

import math
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from .._errors import InvalidArgument

# Under these a block holds the keys and values of consecutive tokens, and does not change once it is full.
_MANAGERS = FullAttentionManager, SlidingWindowManager, ChunkedLocalAttentionManager

# NixlConnector's default. A grant is renewed several times in it, so it also survives a slow step.
_DEFAULT_LEASE = 30


@dataclass(frozen=True)
class Options:
    lease: float
    model: str


def options_of(config: VllmConfig) -> Options:
    """Reads kv_connector_extra_config. Other keys are left to other connectors."""
    extra = config.kv_transfer_config.kv_connector_extra_config
    given = extra.get("kv_lease_duration", _DEFAULT_LEASE)
    try:
        lease = float(given)
    except (TypeError, ValueError):
        lease = math.nan
    if not 0 < lease < math.inf or isinstance(given, bool):
        raise InvalidArgument(f"kv_lease_duration is {given!r}: want a positive number of seconds")
    model = config.model_config
    name = f"{model.model.rstrip('/')}@{model.revision}" if model.revision else model.model.rstrip("/")
    return Options(lease, str(extra.get("model_id") or name))


def check_supported(config: VllmConfig, cache: KVCacheConfig) -> None:
    parallel = config.parallel_config
    for name in ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name) > 1:
            raise InvalidArgument(f"tutti's connector needs a {name} of 1")
    if config.kv_transfer_config.enable_kv_checksum:
        # Those cover the prompt's last token, which is not moved. vLLM would fail every load of just the last block.
        raise InvalidArgument("tutti's connector does not work with enable_kv_checksum")
    if config.num_reprefillable_tokens:
        raise InvalidArgument("tutti's connector cannot serve a drafter that computes the end of a prompt again")
    for group in cache.kv_cache_groups:
        plain = group.enable_kv_transfer and not group.host_resident and not group.prefix_replay_tokens
        for layer, spec in group.kv_cache_specs.items():
            per_token = isinstance(spec, AttentionSpec) and spec.tokens_per_state == 1
            if not (plain and per_token and group.manager_cls in _MANAGERS):
                raise InvalidArgument(
                    f"tutti's connector moves only the keys and values of attention layers, and {layer} has a "
                    f"{type(spec).__name__} under a {group.manager_cls.__name__}"
                )
