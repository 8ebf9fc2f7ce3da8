"""The operators that vLLM's CPU back end expects in torch.ops._C, for greedy decoding without speculation."""

import torch
from torch.nn.functional import scaled_dot_product_attention

_KERNELS = []


def kernel(function):
    _KERNELS.append(function)
    return function


def register():
    for function in _KERNELS:
        setattr(torch.ops._C, function.__name__, function)
    # Layers look these up when they are made, and then use their PyTorch forms, because custom operators are off.
    torch.ops._C.gelu_new = torch.ops._C.gelu_tanh_and_mul = torch.ops._C.silu_and_mul = None


def requests(rows, starts):
    """Yields each request's place in the batch, its row in the runner's tables, and the bounds of its tokens."""
    starts = starts.tolist()
    for place, row in enumerate(rows.tolist()):
        yield place, row, starts[place], starts[place + 1]


@kernel
def init_cpu_memory_env(nodes):
    """Binds no memory to a NUMA node."""


@kernel
def gather_block_table_cpu(table, output, rows, lengths, padded):
    output[: len(rows)] = table[rows]
    output[len(rows) : padded] = 0


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, no_slot):
    slots.fill_(no_slot)
    for _, row, start, end in requests(rows, starts):
        if enabled and row >= 0:
            at = positions[start:end]
            slots[start:end] = table[row, at // block_size] * block_size + at % block_size


@kernel
def prepare_prefill_inputs_cpu(inputs, upcoming, rows, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in requests(rows, starts):
        first = int(computed[row])
        if first < prompt_lengths[row]:
            inputs[start:end] = tokens[row, first : first + end - start]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, start, end in requests(rows, starts):
        positions[start:end] = torch.arange(end - start) + computed[row]
        lengths[place] = computed[row] + end - start


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, starts, lengths, prompt_lengths, *_):
    for place, row, _start, end in requests(rows, starts):
        if lengths[place] > prompt_lengths[row]:
            inputs[end - 1] = sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, counts, sampled, how_many, rejected, starts, tokens, totals):
    for place, row, start, end in requests(rows, starts):
        if row >= 0:
            computed[row] += end - start
            if how_many[place]:
                last[row] = tokens[row, totals[row]] = sampled[place, 0]
                totals[row] += 1


@kernel
def gumbel_sample_cpu(logits, *_):
    """Is greedy at any temperature."""
    return logits.argmax(-1)


@kernel
def get_scheduler_metadata(*_):
    """Plans nothing, because attention runs on one request at a time."""


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_):
    written = torch.nonzero(slots >= 0)[:, 0]
    blocks, within = slots[written] // key_cache.shape[2], slots[written] % key_cache.shape[2]
    key_cache[blocks, :, within] = keys[written]
    value_cache[blocks, :, within] = values[written]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, starts, lengths, scale, causal, alibi, window, table, *_
):
    for place, length, start, end in requests(lengths[: len(starts) - 1], starts):
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (distance >= 0) & (distance < (window if window > 0 else length))
        blocks = table[place, : -(-length // key_cache.shape[2])]
        keys, values = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        queries = query[start:end].transpose(0, 1)
        result = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = result.transpose(0, 1)


@kernel
def mla_decode_kvcache(output, query, cache, scale, table, lengths):
    for place, length in enumerate(lengths.tolist()):
        latents = cache[table[place, : -(-length // cache.shape[1])]].flatten(0, 1)[:length]
        output[place] = torch.softmax(query[place] @ latents.T * scale, -1) @ latents[:, : output.shape[-1]]
