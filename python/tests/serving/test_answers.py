"""Answers through prefill and decode are those of a single server."""

from concurrent.futures import ThreadPoolExecutor

import models
import pytest
from servers import BLOCK


def test_fifty_prompts_are_moved_and_not_recomputed(serve, distilgpt2):
    servers = serve(distilgpt2), serve(distilgpt2, "kv_producer"), serve(distilgpt2, "kv_consumer")
    single, prefill, decode = (server.ready() for server in servers)
    texts = models.texts(50)
    with ThreadPoolExecutor(6) as pool:
        expected = list(pool.map(single.answer, texts))
        assert list(pool.map(lambda text: decode.answer(text, prefill.prefill(text)), texts)) == expected

    prefill.await_free_blocks()
    decode.await_free_blocks()
    tokens = {
        source: decode.metric("prompt_tokens_by_source_total", source=source)
        for source in ("local_compute", "local_cache_hit", "external_kv_transfer")
    }
    assert tokens["local_compute"] == 50 and tokens["local_cache_hit"] > 1000 and tokens["external_kv_transfer"] > 1000
    lacking = sum(-(-(len(text.split()) - 1) // BLOCK) for text in texts) - tokens["local_cache_hit"] / BLOCK
    assert decode.metric("tutti_loaded_blocks_total") == lacking
    block_bytes = 6 * BLOCK * 2 * 768 * 4  # In all layers, keys and values.
    assert 1 <= decode.metric("tutti_received_bytes_total") / (lacking * block_bytes) < 1.01
    assert decode.metric("tutti_loads_total") == decode.metric("tutti_loads_total", outcome="succeeded") >= 45
    assert prefill.metric("tutti_handoffs_total", outcome="released") == 50


# Around the ends of blocks and of the sliding window, and longer than one chunk of prefill.
LENGTHS = 2, 17, 32, 33, 34, 64, 65, 94, 95, 96, 97, 127, 128, 129, 300


@pytest.mark.parametrize("kind", ["sliding", "one_head", "mla"])
def test_tensor_parallel_sizes_may_differ_in_either_direction(serve, tiny, kind):
    servers = [serve(tiny(kind), "kv_both", "--tensor-parallel-size", ranks) for ranks in (1, 2)]
    one, two = (server.ready() for server in servers)
    for seed, (prefill, decode) in enumerate([(one, two), (two, one)]):
        prompts = [models.tokens(length, seed) for length in LENGTHS]
        prompts.append(prompts[-1] + [7] * 50)
        with ThreadPoolExecutor(4) as pool:
            expected = list(pool.map(prefill.answer, prompts))
        for prompt, answer in zip(prompts, expected, strict=True):
            # A prefill of more than one token slides the window past blocks that the decode server needs.
            params = prefill.prefill(prompt, tokens=40 if len(prompt) == 129 else 1)
            assert decode.answer(prompt, params) == answer, len(prompt)
        assert decode.metric("tutti_loads_total", outcome="succeeded") == len(prompts)
    for server in servers:
        server.await_free_blocks()
