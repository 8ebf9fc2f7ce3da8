"""CUDA graphs capture the back end's calls, each replay gives right values, and no wrong data gets past a failure."""

import copy
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tutti
from operations import COLLECTIVES, N, ring

Job = Callable[..., None]

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:.*deprecated")]


def own_values(length: int = 1000) -> torch.Tensor:
    return torch.arange(float(length), device="cuda") + 100 * dist.get_rank()


def capture(function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, function()


def summed(x: torch.Tensor, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    dist.all_reduce(x, group=group)
    return x


def check_sums(function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Checks the replays of a function that returns the sum of two ranks' tensors."""
    x = own_values()
    graph, got = capture(lambda: function(x.clone()))
    for step in range(1, 4):
        x += 1
        graph.replay()
        assert got.tolist() == [2 * (i + step) + 100 for i in range(1000)]


def test_every_operation_gives_in_each_replay_what_it_gives_outside_a_graph(job: Job) -> None:
    def check(rank: int) -> None:
        source = torch.empty(2 * N + 3, 8, device="cuda")

        def run_all(strided: bool, async_op: bool) -> list[torch.Tensor]:
            results, offsets = [], itertools.count()

            def new(rows: int) -> torch.Tensor:
                return (source[:rows] + next(offsets))[:, :: 1 + strided]

            for case in [*COLLECTIVES, ring]:
                outputs, work = case(new, group=None, async_op=async_op)
                if work:
                    work.wait()
                results += [output.clone() for output in outputs]
            return results

        torch.manual_seed(rank)
        for strided, async_op in itertools.product((False, True), repeat=2):
            graph, got = capture(lambda: run_all(strided, async_op))  # noqa: B023
            torch.cuda.empty_cache()  # This would free any temporary that the graph does not own.
            for _ in range(3):
                source.random_(100)
                graph.replay()
                torch.testing.assert_close(got, run_all(strided, async_op), rtol=0, atol=0)

    job(N, check)


@pytest.mark.parametrize("after_a_collective", [False, True])
def test_messages_that_are_not_batched(job: Job, after_a_collective: bool) -> None:
    def check(rank: int) -> None:
        def at_once(x: torch.Tensor) -> torch.Tensor:
            for work in [dist.isend(x, 1 - rank), dist.irecv(y := torch.empty_like(x), 1 - rank)]:
                work.wait()
            return x + y

        def in_turn(x: torch.Tensor) -> torch.Tensor:
            calls = [(dist.send, x), (dist.recv, y := torch.empty_like(x))]
            for call, tensor in reversed(calls) if rank else calls:
                call(tensor, 1 - rank)
            return x + y

        if after_a_collective:
            summed(own_values())
        check_sums(at_once)
        check_sums(in_turn)

    job(2, check)


def test_futures_batches_and_functional_collectives(job: Job) -> None:
    def with_callback(x: torch.Tensor) -> torch.Tensor:
        future = dist.all_reduce(x, async_op=True).get_future()
        return future.then(lambda done: summed(done.value()[0] / 2)).wait()

    def in_batch(x: torch.Tensor) -> torch.Tensor:
        group = dist.group.WORLD
        group._start_coalescing(x.device)
        group.allreduce(x[:300])
        group.allreduce(x[300:])
        return torch.cat(group._end_coalescing(x.device).get_future().wait())

    def check(_: int) -> None:
        check_sums(with_callback)
        check_sums(in_batch)
        check_sums(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD).wait())

    job(2, check)


def test_a_collective_sees_the_result_of_one_that_has_not_been_waited_for(job: Job) -> None:
    def twice(x: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(branch := fork()):
            torch.cuda._sleep(20_000_000)
            dist.all_reduce(x, async_op=True)
        dist.all_reduce(x[::2], dist.ReduceOp.MIN)  # Its copy must not be taken before the sum is there.
        torch.cuda.current_stream().wait_stream(branch)
        return x

    def fork() -> torch.cuda.Stream:
        (branch := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        return branch

    job(2, lambda _: check_sums(twice))


def test_a_graph_reuses_the_memory_of_an_input_only_after_the_wait(job: Job) -> None:
    def gathered_sum(x: torch.Tensor) -> torch.Tensor:
        both, dropped = x.new_empty(2000), x.clone()
        address, work = dropped.data_ptr(), dist.all_gather_into_tensor(both, dropped, async_op=True)
        del dropped
        assert (squatter := torch.full_like(x, -7.5)).data_ptr() != address
        work.wait()
        assert torch.empty_like(squatter).data_ptr() == address
        return both[:1000] + both[1000:]

    job(2, lambda _: check_sums(gathered_sum))


def test_ddp_trains_in_a_graph(job: Job) -> None:
    def check(rank: int) -> None:
        torch.manual_seed(0)
        alone, x = torch.nn.Linear(8, 8).cuda(), torch.randn(2, 4, 8, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
            for _ in range(11):  # DDP measures its first ten steps, which a graph cannot capture.
                model(x[rank]).square().mean().backward()
        model.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            model(x[rank]).square().mean().backward()
        for _ in range(3):
            x.normal_()
            graph.replay()
            alone.zero_grad()
            alone(x).square().mean().backward()
            torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)

    job(2, check)


def test_work_is_over_once_its_capture_is(job: Job) -> None:
    def check(_: int) -> None:
        x = own_values()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            (work := dist.all_reduce(x, async_op=True)).wait()
        assert work.is_completed() and work.wait() and work.wait(timedelta(seconds=60))
        assert work.get_future().wait()[0] is x
        dist.barrier()
        assert x.equal(own_values())
        graph.replay()
        dist.all_reduce(x, async_op=True).wait()
        graph.replay()
        assert x[:2].tolist() == [400, 408]

    job(2, check)


def test_earlier_work_that_ends_during_a_capture_does_not_spoil_it(job: Job) -> None:
    capturing = multiprocessing.Event()

    def check(rank: int) -> None:
        x, y, arrived = own_values(), own_values(), threading.Event()
        check_sums(summed)  # The first launch of a kernel would wait for the pending work.
        if rank == 1:
            capturing.wait()
        work = dist.all_reduce(torch.from_dlpack(x), async_op=True)
        message = (dist.isend if rank else dist.irecv)(y, 1 - rank)
        message.get_future().then(lambda _: arrived.set())
        with torch.cuda.stream(torch.cuda.Stream()):
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            capturing.set()
            arrived.wait()
            with ThreadPoolExecutor() as other_thread:
                other_thread.submit(dist.barrier).result()
            assert work.is_completed()
            work.wait()
            summed(x)
            graph.capture_end()
        graph.replay()
        assert x[:2].tolist() == [200, 204] and y[0].item() == 100

    job(2, check)


def test_what_needs_the_host_is_refused_and_spoils_nothing(job: Job) -> None:
    def check(rank: int) -> None:
        sparse, scaled = own_values().to_sparse(), dist._make_nccl_premul_sum(torch.ones(1, device="cuda"))

        def with_refusals(x: torch.Tensor) -> torch.Tensor:
            message = (dist.isend if rank else dist.irecv)(x.clone(), 1 - rank)
            work = dist.all_reduce(x, async_op=True)
            for words, call in {
                "a barrier": dist.barrier,
                "a wait with a timeout": lambda: work.wait(timedelta(seconds=60)),
                "is_completed": work.is_completed,
                "the future of a message": message.get_future,
                "the all_reduce of a sparse tensor": lambda: dist.all_reduce(sparse),
                "a factor of PREMUL_SUM": lambda: dist.all_reduce(x, scaled),
            }.items():
                with pytest.raises(tutti.InvalidArgument, match=f"graph cannot capture {words}"):
                    call()
            assert summed(torch.ones(1)).item() == 2  # A call on the CPU runs at once, like any other code there.
            message.wait()
            work.wait()
            return x

        check_sums(with_refusals)

    job(2, check)


def test_a_capture_is_refused_if_waits_block_the_host(job: Job, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")

    def check(_: int) -> None:
        with pytest.raises(tutti.InvalidArgument, match="TORCH_NCCL_BLOCKING_WAIT"):
            check_sums(summed)
        assert summed(own_values())[0].item() == 100

    job(2, check)


def test_a_groups_first_collective_may_be_a_replay_behind_a_long_kernel(job: Job) -> None:
    """The library frees memory in the background while that kernel runs, and must then map the peer's."""

    def check(_: int) -> None:
        x = own_values()
        graph, _ = capture(lambda: summed(x))
        torch.cuda._sleep(1_000_000_000)
        graph.replay()
        assert x[:2].tolist() == [100, 102]

    job(2, check)


def test_destroying_the_group_lets_replays_finish(job: Job) -> None:
    def check(_: int) -> None:
        x = summed(own_values())
        graph, _ = capture(lambda: summed(x))
        torch.cuda._sleep(1_000_000_000)
        graph.replay()
        dist.group.WORLD.shutdown()
        assert x[:2].tolist() == [200, 204]

    job(2, check)


@pytest.fixture
def after_a_death(job: Job) -> Callable[..., None]:
    """Rank 0 replays a sum and a use of it. Rank 1 dies instead, and rank 0 goes on with a function of that use."""
    launched = multiprocessing.Event()

    def run(function: Callable[[torch.Tensor], None], status: int = 0) -> None:
        def check(rank: int) -> None:
            x = own_values()
            graph, used = capture(lambda: summed(x) + 1)
            graph.replay()
            assert used[0].item() == 101
            if rank == 1:
                launched.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            graph.replay()
            launched.set()
            function(used)

        job(2, check, victim=1, status=status)

    return run


def test_a_failed_replay_holds_the_stream_until_the_group_is_aborted(after_a_death: Callable[..., None]) -> None:
    def check(used: torch.Tensor) -> None:
        for call in dist.barrier, lambda: dist.all_reduce(used, async_op=True).wait(timedelta(seconds=60)):
            with pytest.raises(tutti.PeerError) as caught:
                call()
            assert caught.value.rank == 1
        assert not torch.cuda.current_stream().query()
        dist.group.WORLD.abort()
        torch.cuda.synchronize()

    after_a_death(check)


def test_a_program_that_needs_a_failed_replay_is_ended(
    after_a_death: Callable[..., None], capfd: pytest.CaptureFixture[str]
) -> None:
    after_a_death(lambda used: print("wrong data:", used.cpu(), flush=True), status=1)
    printed = capfd.readouterr()
    assert "wrong data" not in printed.out and "it died" in printed.err and "ending the process" in printed.err


def test_destroying_the_group_raises_the_failure_of_a_replay(after_a_death: Callable[..., None]) -> None:
    def check(_: torch.Tensor) -> None:
        with pytest.raises(tutti.PeerError):
            dist.destroy_process_group()
        torch.cuda.synchronize()

    after_a_death(check)


def test_a_replay_has_the_timeout_of_its_capture(job: Job) -> None:
    timed_out = multiprocessing.Event()

    def check(rank: int) -> None:
        x = summed(own_values())
        backend = dist.group.WORLD._get_backend(x.device)
        backend._set_default_timeout(timedelta(seconds=1))
        graph, _ = capture(lambda: summed(x))
        backend._set_default_timeout(timedelta(minutes=10))
        if rank == 0:
            graph.replay()
            with pytest.raises(tutti.Timeout):
                dist.barrier()
            assert not torch.cuda.current_stream().query()
            timed_out.set()
        timed_out.wait()
        dist.group.WORLD.abort()

    job(2, check)


def test_ending_a_failed_group_gives_no_wrong_data_to_the_graph_of_another(job: Job) -> None:
    """In one graph, rank 0 sums with rank 1 in one group, and then sums the result with rank 2 in another."""
    launched, aborted = multiprocessing.Event(), multiprocessing.Event()

    def check(rank: int) -> None:
        shards, replicas, x = dist.new_group([0, 1]), dist.new_group([0, 2]), own_values()
        graph, _ = capture(lambda: [summed(x, group) for group in [[shards, replicas], [shards], [replicas]][rank]])
        graph.replay()
        torch.cuda.synchronize()
        if rank == 1:
            launched.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        graph.replay()
        if rank == 0:
            launched.set()
            with pytest.raises(tutti.PeerError):
                dist.barrier(shards)
            shards.abort()
            aborted.set()
        aborted.wait()
        with pytest.raises(tutti.Error):
            dist.barrier(replicas)
        assert not torch.cuda.current_stream().query()
        replicas.abort()
        dist.group.WORLD.abort()

    job(3, check, victim=1)


def test_no_replay_stands_in_for_a_call_that_ran_out_of_memory(job: Job) -> None:
    checked = multiprocessing.Barrier(2)

    def check(rank: int) -> None:
        x, strided = own_values(1 << 24), own_values(1 << 25)[::2]
        graph, _ = capture(lambda: summed(x))
        if rank == 0:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)
            with pytest.raises(torch.OutOfMemoryError):
                summed(strided)
            graph.replay()
        else:
            with pytest.raises(tutti.Error):
                dist.all_reduce(x, async_op=True).wait(timedelta(seconds=60))
        checked.wait()
        dist.group.WORLD.abort()

    job(2, check)


def test_a_graph_that_has_been_destroyed_holds_nothing(job: Job) -> None:
    launched = multiprocessing.Event()

    def check(rank: int) -> None:
        check_sums(summed)
        x = own_values()
        if rank == 1:
            launched.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        work = dist.all_reduce(x, async_op=True)
        launched.set()
        with pytest.raises(tutti.PeerError):
            work.wait(timedelta(seconds=60))
        torch.cuda.synchronize()

    job(2, check, victim=1)
