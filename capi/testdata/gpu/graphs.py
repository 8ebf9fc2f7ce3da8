"""Replays CUDA graphs of collectives and messages in two ranks on GPU 0, and checks the values of every replay."""

import argparse
import os
import signal
import time
from collections.abc import Callable
from unittest import mock

import ranks
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

LENGTH = 4096
HALF = LENGTH // 2

Results = dict[str, torch.Tensor]


def inputs(step: int) -> torch.Tensor:
    """Returns a row for each rank. The values are small whole numbers, so that sums are exact."""
    return torch.randint(-1000, 1000, (2, LENGTH), generator=torch.Generator().manual_seed(step)).float()


def communicate(x: torch.Tensor, rank: int) -> Results:
    def new(length: int = LENGTH) -> torch.Tensor:
        return x.new_zeros(length)

    got: Results = {}
    dist.all_reduce(got.setdefault("all_reduce", x.clone()))
    work = dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX, async_op=True)
    doubled = 2 * x
    work.wait()
    got["asynchronous all_reduce"] = largest + doubled
    dist.broadcast(got.setdefault("broadcast", x.clone()), 1)
    dist.reduce(got.setdefault("reduce", x.clone()), 0)
    dist.all_gather_into_tensor(got.setdefault("all_gather_into_tensor", new(2 * LENGTH)), x)
    dist.all_gather(parts := [new(), new()], x)
    got["all_gather"] = torch.cat(parts)
    dist.reduce_scatter_tensor(got.setdefault("reduce_scatter_tensor", new(HALF)), x)
    dist.reduce_scatter(got.setdefault("reduce_scatter", new(HALF)), list(x.chunk(2)))
    dist.all_to_all_single(got.setdefault("all_to_all_single", new()), x)
    dist.all_to_all(list(got.setdefault("all_to_all", new()).chunk(2)), list(x.chunk(2)))
    parts = list(got.setdefault("gather", new(2 * LENGTH)).chunk(2))
    dist.gather(x, parts if rank == 1 else None, 1)
    dist.scatter(got.setdefault("scatter", new(HALF)), list(x.chunk(2)) if rank == 0 else None, 0)
    received = got.setdefault("batch_isend_irecv", new())
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    ):
        work.wait()
    (dist.recv if rank else dist.send)(got.setdefault("send and recv", x.clone()), 1 - rank)
    return got


def expected(rows: torch.Tensor, rank: int) -> Results:
    total, own_blocks = rows.sum(0), rows.chunk(2, 1)[rank]
    return {
        "all_reduce": total,
        "asynchronous all_reduce": rows.amax(0) + 2 * rows[rank],
        "broadcast": rows[1],
        "reduce": rows[1] if rank else total,
        "all_gather_into_tensor": rows.flatten(),
        "all_gather": rows.flatten(),
        "reduce_scatter_tensor": own_blocks.sum(0),
        "reduce_scatter": own_blocks.sum(0),
        "all_to_all_single": own_blocks.flatten(),
        "all_to_all": own_blocks.flatten(),
        "gather": rows.flatten() if rank else torch.zeros(2 * LENGTH),
        "scatter": own_blocks[0],
        "batch_isend_irecv": rows[1 - rank],
        "send and recv": rows[0],
    }


def check_graph(rank: int, replays: int) -> str:
    x = inputs(0)[rank].cuda()
    communicate(x, rank)  # PyTorch's back end "nccl" makes its communicators here.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = communicate(x, rank)
        joined = torch.cat(list(got.values()))
    for step in range(1, replays + 1):
        x.copy_((rows := inputs(step))[rank])
        graph.replay()
        wanted = expected(rows, rank)
        for name, values in zip(got, joined.cpu().split([len(each) for each in got.values()]), strict=True):
            assert values.equal(wanted[name]), f"{name} is wrong in replay {step}"
    return f"torch.cuda.graph: {len(got)} operations are right in {replays} replays"


def layer(x: torch.Tensor) -> torch.Tensor:
    group = dist.group.WORLD
    total = functional.all_reduce(x + 1, "sum", group)
    block = functional.reduce_scatter_tensor(2 * x, "sum", 0, group)
    exchanged = functional.all_to_all_single(x - 1, None, None, group)
    dist.all_reduce(largest := 3 * x, dist.ReduceOp.MAX)
    return total + functional.all_gather_tensor(block + 1, 0, group) + exchanged + largest


def check_compiled(rank: int, replays: int) -> str:
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))

    def check_step(step: int) -> None:
        rows = inputs(step)
        wanted = 3 * rows.sum(0) + rows.chunk(2, 1)[rank].flatten() + 3 * rows.amax(0) + 2
        assert compiled(rows[rank].cuda()).cpu().equal(wanted), f"the compiled function is wrong in step {step}"

    for step in range(3):  # PyTorch runs the function once before it captures it.
        check_step(step)
    calls, replay = backend._get_sequence_number_for_group(), torch.cuda.CUDAGraph.replay
    assert calls > 0, "the back end does not count its calls"
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as counted:
        for step in range(replays):
            check_step(3 + step)
    assert counted.call_count == replays, f"{replays} steps have replayed {counted.call_count} graphs"
    assert backend._get_sequence_number_for_group() == calls, "a collective was called outside the graph"
    return f"torch.compile: 5 collectives are right in {replays} replays, and none was called outside the graph"


def check_graph_break(rank: int, replays: int) -> str:
    """PyTorch does not compile async_op=True, so that call runs between two graphs, on their memory."""

    @torch.compile(mode="reduce-overhead")
    def compiled(x: torch.Tensor) -> torch.Tensor:
        y = functional.all_reduce(x + 1, "sum", dist.group.WORLD) + x
        dist.all_reduce(y, async_op=True).wait()
        return 2 * y

    for step in range(replays):
        torch.compiler.cudagraph_mark_step_begin()
        rows = inputs(step)
        assert compiled(rows[rank].cuda()).cpu().equal(6 * rows.sum(0) + 8), f"the result is wrong in step {step}"
    return f"torch.compile: an asynchronous all_reduce between graphs is right in {replays} steps"


def check_kill(rank: int, replays: int) -> str:
    """Rank 1 dies with two replays launched, and rank 0 launches six."""
    x = torch.zeros(LENGTH, device="cuda")
    dist.all_reduce(x)
    if options.backend == "nccl":  # PyTorch's watchdog ends the process if it still lists that call when the peer dies.
        dist.group.WORLD._wait_for_pending_works()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(total := x.clone())
    for step in range(replays):
        x.fill_(step)
        graph.replay()
        assert total[-1].item() == 2 * step, f"the sum is wrong in replay {step}"
    ends = []
    for _ in range(2 if rank else 6):
        graph.replay()
        ends.append(torch.cuda.current_stream().record_event())
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3)  # A death is noticed at once, so a stream that is not held has gone on by then.
    passed = sum(end.query() for end in ends)
    assert passed <= 2, f"the stream has passed {passed} replays, and the dead rank took part in 2 at most"
    dist.group.WORLD.abort()
    torch.cuda.synchronize()
    return f"a kill: the stream was held after {passed} of {len(ends)} replays, and an abort has released it"


def rank_main(rank: int, join: Callable[[], None]) -> None:
    torch.cuda.set_device(0)
    join()
    for check in [check_kill] if options.kill else [check_graph, check_compiled, check_graph_break]:
        began = time.monotonic()
        outcome = check(rank, options.replays)
        if rank == 0:
            print(f"{options.backend}, {outcome} ({time.monotonic() - began:.1f} s)", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("backend", choices=["nccl", "tutti"], help='"nccl" needs tutti to be preloaded')
parser.add_argument("--replays", type=int, default=1000)
parser.add_argument("--two-hosts", action="store_true", help="give each rank its own TUTTI_HOST_ID")
parser.add_argument("--kill", action="store_true", help="kill a rank after that many replays, and check the other")
options = parser.parse_args()
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The kernels are too few to gain from a pool of compilers.
ranks.run(rank_main, options.backend, [0, int(options.two_hosts)], victim=1 if options.kill else -1)
