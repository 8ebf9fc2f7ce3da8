"""Times a collective of torch.distributed on floats, or a step of DDP, by the method of "tutti bench".

Usage: pytorch.py BACKEND RANKS COLLECTIVE SIZE,SIZE,... SECONDS

The back end "fake" does nothing, so it shows what PyTorch itself takes for a call. Its results are not checked.
"""

import importlib
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# The ranks keep in step through shared memory, since the fake back end has no barrier and reduces nothing.
RANKS = int(sys.argv[2])
BARRIER = multiprocessing.get_context("fork").Barrier(RANKS)
SECONDS = multiprocessing.get_context("fork").RawArray("d", RANKS)


def make_call(name: str, dst: torch.Tensor, src: torch.Tensor) -> Callable[[int], object]:
    """Returns a function of the root. Where Gloo works only in place, it is spared the copy."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def send_recv(_: int) -> None:
        for work in dist.isend(src, (rank + 1) % ranks), dist.irecv(dst, (rank - 1) % ranks):
            if work is not None:
                work.wait()

    calls: dict[str, Callable[[int], object]] = {
        "allreduce": lambda _: dist.all_reduce(dst),
        "reduce": lambda root: dist.reduce(dst, root),
        "reducescatter": lambda _: dist.reduce_scatter_tensor(dst, src),
        "broadcast": lambda root: dist.broadcast(src if rank == root else dst, root),
        "allgather": lambda _: dist.all_gather_into_tensor(dst, src),
        "alltoall": lambda _: dist.all_to_all_single(dst, src),
        "sendrecv": send_recv,
    }
    return calls[name]


def time_calls(call: Callable[[int], object], calls: int) -> float:
    """Returns the seconds that the slowest rank takes."""
    ranks = dist.get_world_size()
    BARRIER.wait()
    dist.barrier()
    began = time.perf_counter()
    for i in range(calls):
        call(i % ranks)
    SECONDS[dist.get_rank()] = time.perf_counter() - began
    BARRIER.wait()
    return float(max(SECONDS))


def count_wrong(name: str, call: Callable[[int], object], dst: torch.Tensor) -> int:
    """Makes one more call, since sums in place do not keep their inputs. Every input is 1."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dst.fill_(1 if name in ("allreduce", "reduce") else 0)
    call(0)
    untouched = rank != 0 if name == "reduce" else rank == 0 and name == "broadcast"
    wrong = (dst != (ranks if "reduce" in name else 1)).sum() * (not untouched)
    dist.all_reduce(wrong)
    return int(wrong)


def measure(name: str, size: int, duration: float) -> dict[str, float]:
    ranks = dist.get_world_size()
    dst_blocks = ranks if name in ("allgather", "alltoall") else 1
    src_blocks = ranks if name in ("reducescatter", "alltoall") else 1
    blocks = max(dst_blocks, src_blocks)
    count = max(size // 4 // blocks, min(size, 1))
    dst, src = torch.zeros(dst_blocks * count), torch.ones(src_blocks * count)
    call = make_call(name, dst, src)

    calls, seconds = 1, 0.0
    while seconds < duration / 4 and calls < 1 << 30:
        calls *= 2
        seconds = time_calls(call, calls)
    calls = max(3, int(duration / seconds * calls))
    seconds = time_calls(call, calls)
    wrong = 0 if dist.get_backend() == "fake" else count_wrong(name, call, dst)
    return {"bytes": 4 * blocks * count, "microseconds": seconds / calls * 1e6, "wrong": wrong}


def measure_ddp() -> dict[str, float]:
    """A model of 25.2 million parameters, with 8 samples for each rank."""
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
    )
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 2048) + dist.get_rank()

    def step(_: int) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    time_calls(step, 3)
    seconds = time_calls(step, 10) / 10
    own = torch.stack([parameter.detach().sum() for parameter in model.parameters()])
    dist.broadcast(first := own.clone(), 0)
    dist.all_reduce(wrong := (own != first).sum())
    return {"bytes": 96 << 20, "microseconds": seconds * 1e6, "wrong": int(wrong)}


def run_rank(rank: int, store: str) -> None:
    backend, _, name, sizes, duration = sys.argv[1:]
    if backend == "fake":
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
    dist.init_process_group(backend, store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    results = (
        [measure_ddp()] if name == "ddp" else [measure(name, int(size), float(duration)) for size in sizes.split(",")]
    )
    if rank == 0:
        print(json.dumps({"results": results}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        mp.start_processes(run_rank, (f"{directory}/store",), RANKS, start_method="fork")
