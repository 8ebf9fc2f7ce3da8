"""The workers of vLLM's connector, as processes with caches of tensors. These tests need no vLLM."""

import itertools
import logging
import multiprocessing
import time

import pytest
import torch
from tutti._handoff.manifest import Part, of_all_ranks, reads
from tutti._handoff.worker import Layers, Load, Orders, Results, Worker
from tutti.transfer import Agent

LAYERS, BLOCKS = 4, 48


def test_every_rank_reads_each_of_its_heads_once_from_a_rank_that_has_it():
    def part(total, ranks):
        shards = min(total, ranks)
        return Part(0, total // shards, shards, [""] * ranks)

    for total, ours, theirs in itertools.product([1, 2, 6, 8, 12], [1, 2, 3, 4, 8, 16], [1, 2, 3, 4, 8, 16]):
        if any(max(total, ranks) % min(total, ranks) for ranks in (ours, theirs)):
            continue
        dst, src, used = part(total, ours), part(total, theirs), set()
        for rank in range(ours):
            got = []
            for read in reads(rank, ours, dst, src):
                assert read.dst_head == len(got) and read.src_head + read.heads <= src.heads
                first = read.rank * total // theirs + read.src_head
                got += range(first, first + read.heads)
                used.add(read.rank)
            assert got == [rank * total // ours + head for head in range(dst.heads)]
        assert len(used) >= min(ours, theirs)


def whole_cache(seed, heads, dtype):
    """In vLLM's layout: layers, blocks, heads, tokens, and keys with values."""
    shape = LAYERS, BLOCKS, heads, 16, 256 * dtype.itemsize
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def await_results(worker):
    for _ in range(60_000):
        if (results := worker.results()) != Results():
            return results
        time.sleep(0.001)
    pytest.fail("nothing has ended")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(("prefill_ranks", "decode_ranks"), [(1, 2), (2, 1)])
def test_tensor_parallel_sizes_that_differ_give_exact_caches(
    processes, device, monkeypatch, prefill_ranks, decode_ranks, transport
):
    monkeypatch.setenv("TUTTI_SECRET", "for tests")
    monkeypatch.setenv("TUTTI_TRANSPORT", transport)
    kinds = (8, torch.bfloat16), (4, torch.float8_e4m3fn), (1, torch.bfloat16)  # The last is as in MLA.
    dst, src = (torch.randperm(BLOCKS)[:20].tolist() for _ in range(2))
    forks = multiprocessing.get_context("fork")
    parts, step = [forks.SimpleQueue() for _ in range(prefill_ranks)], forks.Barrier(prefill_ranks + decode_ranks)

    def own_heads(cache, rank, ranks):
        return cache if cache.shape[2] == 1 else cache.chunk(ranks, 2)[rank]

    def start(agent, seed, rank, ranks):
        caches = [own_heads(whole_cache(seed, *kind), rank, ranks).contiguous().to(device) for kind in kinds]
        layers = [
            Layers(0, min(ranks, heads), cache.view(dtype), 1)
            for cache, (heads, dtype) in zip(caches, kinds, strict=True)
        ]
        return caches, Worker(agent, rank, ranks, layers, logging.getLogger())

    def prefill(agent, rank):
        _, worker = start(agent, 1, rank, prefill_ranks)
        worker.carry_out(Orders(grants={"grant": [src]}, sent={"grant": "request"}, leases={"grant": 3600}))
        for _ in range(decode_ranks):
            parts[rank].put(worker.parts)
        step.wait()
        worker.carry_out(Orders(revocations={"grant"}))
        assert worker.results() == Results(freed={"request"})
        step.wait()
        step.wait()

    def decode(agent, rank):
        caches, worker = start(agent, 2, rank, decode_ranks)
        source = of_all_ranks([each.get() for each in parts])
        worker.carry_out(Orders(loads=[Load("request", "grant", source, [dst], [src])]))
        assert await_results(worker) == Results(loaded={"request"})
        step.wait()
        step.wait()
        worker.carry_out(Orders(loads=[Load("late", "grant", source, [dst[::-1]], [src])]))
        assert await_results(worker) == Results(loaded={"late"}, failed={"late"})
        step.wait()
        for cache, kind in zip(caches, kinds, strict=True):
            expected = whole_cache(2, *kind)
            expected[:, dst] = whole_cache(1, *kind)[:, src]
            assert torch.equal(cache.cpu(), own_heads(expected, rank, decode_ranks))

    def main(index):
        torch.set_num_threads(1)
        with Agent() as agent:
            prefill(agent, index) if index < prefill_ranks else decode(agent, index - prefill_ranks)

    processes(prefill_ranks + decode_ranks, main)
