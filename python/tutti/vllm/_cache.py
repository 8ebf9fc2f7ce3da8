"""Describes vLLM's cache on one rank, and all that decides what its bytes mean."""

import torch
from vllm import __version__ as vllm_version
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, MLAAttentionSpec

from .._handoff.worker import Layers

_HEAD_AXIS = 2

# These entries of a model's configuration say where it came from, or what wrote it.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "transformers_version"}


def describe(
    config: VllmConfig, cache: KVCacheConfig, tensors: dict[str, torch.Tensor]
) -> tuple[list[Layers], dict[str, str]]:
    """Divides the layers into parts, and returns those with the facts that another engine must share."""
    modules = config.compilation_config.static_forward_context
    parts: list[Layers] = []
    facts = _model_facts(config)
    for index, group in enumerate(cache.kv_cache_groups):
        alike: dict[tuple[int, str], dict[str, torch.Tensor]] = {}
        for name, spec in group.kv_cache_specs.items():
            module = modules[name]
            if getattr(module, "kv_sharing_target_layer_name", None):
                continue  # It reads the cache of another layer.
            # A block of the scheduler's may consist of several of the kernel's.
            view = spec.slice_for_tp_transfer(tensors[name])[""].unflatten(0, (cache.num_blocks, -1))
            view = view.permute(
                0, 1, _HEAD_AXIS, *sorted(range(_HEAD_AXIS + 1, view.ndim), key=view.stride, reverse=True)
            )
            shards = _shards(config, spec)
            _, kernel_blocks, heads, *head = view.shape
            kernel = module.get_attn_backend().get_name(), getattr(module, "isa", None)  # CPU kernels pack by ISA.
            form = (
                f"{shards * heads} heads of {kernel_blocks}x{tuple(head)} {view.dtype} "
                f"for {' '.join(filter(None, kernel))}"
            )
            alike.setdefault((shards, form), {})[name] = view
        for (shards, form), views in alike.items():
            names = list(views)
            facts[f"part {len(parts)} of the cache"] = (
                f"{len(names)} layers from {names[0]} in group {index} of {group.block_size} tokens a block, "
                f"with {form}"
            )
            parts.append(Layers(index, shards, list(views.values()), _HEAD_AXIS))
    return parts, facts


def _shards(config: VllmConfig, spec: AttentionSpec) -> int:
    """Returns how many different slices of a layer's heads the ranks hold."""
    ranks: int = config.parallel_config.tensor_parallel_size
    if spec.max_tp_shards or isinstance(spec, MLAAttentionSpec):
        return min(ranks, spec.max_tp_shards or 1)
    if spec.num_kv_heads > 1:
        return ranks
    # One head for each rank may be a copy of a neighbour's. If this guess is too high, the handshake is refused.
    draft = config.speculative_config and config.speculative_config.draft_model_config
    heads: int = max(model.get_total_num_kv_heads() for model in (config.model_config, draft) if model)
    return min(ranks, heads)


def _model_facts(config: VllmConfig) -> dict[str, str]:
    model, cache = config.model_config, config.cache_config
    facts = {
        "vLLM's version": vllm_version,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "kv_cache_dtype": cache.cache_dtype,
        "the cache's layout": cache.get_resolved_kv_cache_layout().name,
    }
    # Overrides, such as those of the rotary embedding, change the keys of a model that has the same name.
    for key, value in model.hf_text_config.to_dict().items():
        if key not in _INCIDENTAL:
            facts[f"the model's {key}"] = value
    return {name: repr(value) for name, value in facts.items()}
