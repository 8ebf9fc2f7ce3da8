"""Times the pull of one request's KV cache from Python: 256 scattered blocks in each of 32 layers, with a note.

python3 bench/kvcache.py [--block-kib 64] [--rounds 3] [--device cuda]

It compares tutti with NIXL and with a plain copy, over shared memory and over TCP on loopback. Each layer is a
bfloat16 tensor of its own. NIXL is called as vLLM's connector calls it, and the fastest of several settings counts.
Each contender runs in two new processes in each round. It needs tutti and PyTorch, and NIXL is optional.
NIXL's wheel needs PyTorch from PyPI: beside conda-forge's, it crashes on import.
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from tutti import transfer

LAYERS, BLOCKS, MOVED = 32, 512, 256
PULLS, BURST, WARM_UP = 12, 5, 2
PATIENCE = 300

Cache = list[torch.Tensor]
Wait = Callable[[], None]
Start = Callable[[list[int], list[int]], Wait]


class Contender(NamedTuple):
    name: str
    environment: dict[str, str]
    ucx: dict[str, str] | None = None
    """The parameters of NIXL's back end, or None for tutti."""


def contenders(transport: str, device: str) -> Iterator[Contender]:
    yield Contender("tutti", {"TUTTI_TRANSPORT": transport, "TUTTI_IFACE": "lo"})
    if not importlib.util.find_spec("nixl"):
        return
    transports = {"shm": "sm,tcp" + ",cuda_ipc" * (device == "cuda"), "tcp": "tcp"}[transport]
    environment = {"UCX_TLS": transports + ",cuda_copy" * (device == "cuda"), "UCX_NET_DEVICES": "lo"}
    yield Contender("NIXL", environment, {})
    yield Contender("NIXL, 4 threads as in vLLM", environment, {"num_threads": "4"})
    yield Contender("NIXL, blind to failures", environment, {"ucx_error_handling_mode": "none"})
    if transport == "tcp":
        large = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
        yield Contender("NIXL, segments of 1 MiB", environment | large, {})


def new_cache(block_kib: int, device: str, filled: bool) -> Cache:
    """Each block of a filled cache holds a number that tells its layer and itself."""
    layers = [torch.zeros(BLOCKS, block_kib << 9, dtype=torch.bfloat16, device=device) for _ in range(LAYERS)]
    for index, layer in enumerate(layers if filled else ()):
        layer.view(torch.int16)[:] = torch.arange(index * BLOCKS, (index + 1) * BLOCKS)[:, None]
    return layers


def with_tutti(cache: Cache, other: Connection, serves: bool) -> Start:
    agent = transfer.Agent("127.0.0.1:0", "a benchmark")
    region = agent.register_cache("kv", cache)
    if serves:
        other.send(region.grant("read_only", range(BLOCKS)).handle)
        other.recv()
    handle = other.recv()
    agent.link(handle.peer)
    return lambda dst, src: agent.pull(region, handle, transfer.Blocks(dst, src), note=b"request").wait


def with_nixl(cache: Cache, other: Connection, serves: bool, ucx: dict[str, str]) -> Start:
    nixl = importlib.import_module("nixl._api")
    agent = nixl.nixl_agent("prefill" if serves else "decode", nixl.nixl_agent_config(backends=[]))
    agent.create_backend("UCX", ucx)
    agent.register_memory(cache)
    size, kind = cache[0][0].nbytes, "VRAM" if cache[0].is_cuda else "DRAM"
    blocks = [(layer.data_ptr() + block * size, size, 0) for layer in cache for block in range(BLOCKS)]
    if serves:
        other.send((agent.get_agent_metadata(), blocks))
        other.recv()
    metadata, their_blocks = other.recv()
    theirs = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), their_blocks, kind)
    own, layers = agent.prep_xfer_dlist("NIXL_INIT_AGENT", blocks, kind), BLOCKS * np.arange(LAYERS)[:, None]

    def start(dst: list[int], src: list[int]) -> Wait:
        request = agent.make_prepped_xfer(
            "READ", own, (layers + dst).ravel(), theirs, (layers + src).ravel(), b"request"
        )
        agent.transfer(request)

        def wait() -> None:
            while (state := agent.check_xfer_state(request)) == "PROC":
                os.sched_yield()
            assert state == "DONE", state
            request.release()

        return wait

    return start


def with_copy(cache: Cache, source: Cache) -> Start:
    def start(dst: list[int], src: list[int]) -> Wait:
        pairs = zip(cache, source, strict=True)
        if cache[0].is_cuda:
            to, origin = torch.tensor([dst, src], device="cuda")
            for own, theirs in pairs:
                own[to] = theirs[origin]
            return torch.cuda.synchronize
        for pair in pairs:
            rows, their_rows = (layer.view(torch.int16).numpy() for layer in pair)
            for block, their_block in zip(dst, src, strict=True):
                rows[block] = their_rows[their_block]
        return lambda: None

    return start


class Times(NamedTuple):
    """In seconds."""

    whole: list[float]
    first_start: list[float]
    """Of a pull that finds the CPU's caches flushed by the last one, and the library's threads asleep."""
    next_start: list[float]
    """Of a pull that is started straight after another, as when one step of a server admits several requests."""


def time_pulls(cache: Cache, start: Start) -> Times:
    def timed(dst: list[int], src: list[int], starts: list[float]) -> Wait:
        began = time.perf_counter()
        wait = start(dst, src)
        starts.append(time.perf_counter() - began)
        return wait

    times = Times([], [], [])
    for _ in range(WARM_UP + PULLS):
        dst, src = (torch.randperm(BLOCKS)[:MOVED].tolist() for _ in range(2))
        began = time.perf_counter()
        timed(dst, src, times.first_start)()
        times.whole.append(time.perf_counter() - began)
        for index, layer in enumerate(cache):
            assert (layer.view(torch.int16)[dst, -1] - index * BLOCKS).tolist() == src, "the blocks are wrong"
    for wait in [timed(dst, src, times.next_start) for _ in range(WARM_UP + BURST)]:
        wait()
    return Times(*(each[WARM_UP:] for each in times))


def run_end(contender: Contender | None, options: Any, other: Connection, results: Connection | None) -> None:
    """Is the process that pulls, or without results the one that serves until it is killed."""
    torch.set_num_threads(1)
    cache = new_cache(options.block_kib, options.device, filled=results is None)
    if contender is None:
        start = with_copy(cache, new_cache(options.block_kib, options.device, filled=True))
    else:
        os.environ |= contender.environment | {"NIXL_LOG_LEVEL": "WARN"}
        serves = results is None
        start = (
            with_tutti(cache, other, serves)
            if contender.ucx is None
            else with_nixl(cache, other, serves, contender.ucx)
        )
    assert results
    results.send(time_pulls(cache, start))
    other.recv()


def run(contender: Contender | None, options: Any) -> Times:
    forks = multiprocessing.get_context("fork")
    (ours, theirs), (results, into) = forks.Pipe(), forks.Pipe()
    ends = [(ours, into), (theirs, None)][: 2 if contender else 1]
    processes = [forks.Process(target=run_end, args=(contender, options, *end)) for end in ends]
    for process in processes:
        process.start()
    try:
        if results not in multiprocessing.connection.wait([results, *(each.sentinel for each in processes)], PATIENCE):
            raise SystemExit(f"{contender} has failed")
        return Times(*results.recv())
    finally:
        for process in processes:
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--block-kib", type=int, default=64, help="64 is 16 tokens of Llama 3 8B, in one layer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    rows: list[tuple[str, Contender | None]] = [("", None)]
    rows += [(transport, each) for transport in ("shm", "tcp") for each in contenders(transport, options.device)]
    times: list[list[Times]] = [[] for _ in rows]
    for _ in range(options.rounds):
        for (_, contender), rounds in zip(rows, times, strict=True):
            rounds.append(run(contender, options))

    fastest: dict[tuple[str, bool], float] = {}
    print(f"{'medians':34}{'ms':>9}{'GB/s':>8}{'first start, µs':>18}{'next start':>12}")
    for (transport, contender), rounds in zip(rows, times, strict=True):
        whole, first, later = (statistics.median(itertools.chain(*each)) for each in zip(*rounds, strict=True))
        rate = LAYERS * MOVED * (options.block_kib << 10) / whole / 1e9
        name = f"{transport} {contender.name}" if contender else "a plain copy in one thread"
        print(f"{name:34}{whole * 1e3:9.2f}{rate:8.2f}{first * 1e6:18.0f}{later * 1e6:12.0f}")
        key = transport, contender is not None and contender.ucx is not None
        fastest[key] = min(whole, fastest.get(key, whole))
    for transport in "shm", "tcp":
        if (transport, True) in fastest:
            ratio = fastest[transport, True] / fastest[transport, False]
            print(f"{transport}: tutti is {ratio:.2f} times as fast as NIXL")


if __name__ == "__main__":
    main()
