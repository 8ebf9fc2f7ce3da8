"""Measures from outside how much GPU and pinned memory the library takes, and reduces a tensor on a nearly full GPU.

It needs GPU 0 to itself, since CUDA tells only how much of the whole GPU is free.
"""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import ranks
import torch
import torch.distributed as dist

MIB = 1 << 20
LIMIT, CALLS, TENSOR = 128 * MIB, 32, 256 * MIB
LARGE_TENSOR, LEFT_FREE = 2048 * MIB, 1536 * MIB
SEGMENT_STEP = 20 * MIB  # An expandable segment grows by this much, so a new tensor may find that much ready for it.

# Each layout has the hosts of its ranks, and its variables.
LAYOUTS = {
    "one-gpu": ([0, 0], {}),
    "separate-gpus": ([0, 0], {"TUTTI_SEPARATE_GPUS": "on"}),
    "two-hosts": ([0, 0, 1, 1], {}),
}
ALLOCATORS = {"default": "expandable_segments:False", "expandable": "expandable_segments:True"}


def gpu_in_use() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def pinned_in_use() -> int:
    """Returns the process's resident memory that is shared or locked. CUDA maps pinned memory as shared."""
    pattern = r"^\w+-\w+ ...(.) .*?^Rss: +(\d+) kB.*?^Locked: +(\d+) kB"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return sum(int(resident if sharing == "s" else locked) << 10 for sharing, resident, locked in mappings)


def check_that_pinned_memory_shows() -> None:
    before = pinned_in_use()
    pinned = torch.zeros(32 * MIB, dtype=torch.uint8, pin_memory=True)
    assert pinned_in_use() - before >= pinned.nbytes, "/proc does not show this driver's pinned memory"


def with_pattern(x: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each piece of a tensor with some whole numbers. The pieces are small, since the GPU may be nearly full."""
    for number, piece in enumerate(x.split(8 * MIB)):
        yield piece, (torch.arange(len(piece), device="cuda", dtype=torch.float32) + number) % 251


def new_tensor(size: int, rank: int) -> torch.Tensor:
    x = torch.empty(size // 4, device="cuda")
    for piece, pattern in with_pattern(x):
        piece.copy_(pattern + rank)
    return x


def is_summed(x: torch.Tensor, size: int, times: int) -> bool:
    scale = float(size ** (times - 1))
    return all(piece.equal((size * pattern + sum(range(size))) * scale) for piece, pattern in with_pattern(x))


class Job:
    """The ranks meet and add up their figures without the library, so that they can do so before it has started."""

    def __init__(self, backend: str, layout: str, allocator: str) -> None:
        self.backend, self.allocator, self.name = backend, allocator, f"{backend}, {layout}, {allocator} allocator"
        self.hosts, self.variables = LAYOUTS[layout]
        self.size = len(self.hosts)
        self.barrier, self.figures = ranks.forking.Barrier(self.size), ranks.forking.Array("q", self.size)

    def gather(self, rank: int, figure: int) -> list[int]:
        self.figures[rank] = figure
        self.barrier.wait()
        figures = self.figures[:]
        self.barrier.wait()
        return figures

    def rank_main(self, rank: int, join: Callable[[], None]) -> None:
        os.environ.update(self.variables, PYTORCH_CUDA_ALLOC_CONF=ALLOCATORS[self.allocator])
        torch.cuda.set_device(0)
        self.check_queue(rank, join)
        self.check_full_gpu(rank)

    def check_queue(self, rank: int, join: Callable[[], None]) -> None:
        x = new_tensor(TENSOR, rank)
        assert torch.cuda.memory_snapshot()[0]["is_expandable"] == (self.allocator == "expandable")
        torch.cuda.Stream().synchronize()  # PyTorch makes its pool of streams, which takes memory too.
        check_that_pinned_memory_shows()
        torch.cuda.synchronize()
        reserved = sum(self.gather(rank, torch.cuda.memory_reserved()))
        gpu_before, pinned_before = gpu_in_use() - reserved, pinned_in_use()
        self.barrier.wait()

        join()
        gpu_peak, works = 0, []
        for _ in range(CALLS):
            works.append(dist.all_reduce(x, async_op=True))
            gpu_peak = max(gpu_peak, gpu_in_use())
        pinned_peak = pinned_in_use()
        for work in works:
            work.wait()
        torch.cuda.synchronize()
        gpu_peak, pinned_peak = max(gpu_peak, gpu_in_use()), max(pinned_peak, pinned_in_use())

        reserved = sum(self.gather(rank, torch.cuda.memory_reserved()))
        gpu = max(self.gather(rank, gpu_peak - reserved - gpu_before)) // self.size
        pinned = max(self.gather(rank, pinned_peak - pinned_before))
        if rank == 0:
            print(f"{self.name}: {gpu / MIB:.1f} MiB of the GPU and {pinned / MIB:.1f} MiB pinned a rank", flush=True)
        assert is_summed(x, self.size, CALLS), "the sums are wrong"
        assert gpu + pinned < LIMIT, f"a rank takes {(gpu + pinned) / MIB:.1f} MiB"

    def check_full_gpu(self, rank: int) -> None:
        x = new_tensor(LARGE_TENSOR, rank)
        torch.cuda.empty_cache()
        self.barrier.wait()
        excess = torch.cuda.mem_get_info()[0] - LEFT_FREE + SEGMENT_STEP
        filler = torch.empty(0 if rank else excess, dtype=torch.uint8, device="cuda")
        self.barrier.wait()
        free = torch.cuda.mem_get_info()[0]
        assert free <= LEFT_FREE, f"{free // MIB} MiB are still free"
        dist.all_reduce(x)
        assert is_summed(x, self.size, 1), "the sum on a nearly full GPU is wrong"
        self.barrier.wait()
        del filler
        if rank == 0:
            print(f"{self.name}: {x.nbytes // MIB} MiB are summed rightly with {free // MIB} MiB free", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=["nccl", "tutti"], help='"nccl" needs tutti to be preloaded')
parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
options = parser.parse_args()
for layout in options.layouts:
    for allocator in options.allocators:
        job = Job(options.backend, layout, allocator)
        ranks.run(job.rank_main, job.backend, job.hosts)
