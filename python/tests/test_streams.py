"""Work on CUDA tensors orders streams and leaves the host free, and no wrong data gets past a failure."""

import multiprocessing
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti

pytestmark = pytest.mark.usefixtures("gpu")


def own_values(length=1000):
    return torch.arange(float(length), device="cuda") + 100 * dist.get_rank()


def spin():
    """Keeps the current stream busy for about 0.1 s."""
    torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("how", ["call", "wait", "future"])
def test_the_host_runs_ahead_of_a_late_peer(job, how):
    ran_ahead = multiprocessing.Event()

    def doubled_sum():
        work = dist.all_reduce(x := own_values(), async_op=how != "call")
        if work:
            (work if how == "wait" else work.get_future().then(lambda done: done.value()[0])).wait()
        return 2 * x

    def check(rank):
        wanted = doubled_sum().cpu()
        if rank == 1:
            ran_ahead.wait()
        got = doubled_sum()
        assert rank == 1 or not torch.cuda.current_stream().query()
        ran_ahead.set()
        assert got.cpu().equal(wanted) and wanted[1] == 204

    job(2, check)


def test_work_follows_its_callers_stream_and_a_waiter_on_another(job):
    def check(rank):
        x, producer, consumer = own_values(), torch.cuda.Stream(), torch.cuda.Stream()
        dist.all_reduce(x.clone())
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            spin()
            x += 1
            work = dist.all_reduce(x, async_op=True)
        with torch.cuda.stream(consumer):
            work.wait()
            assert x[:2].tolist() == [102, 104]

    job(2, check)


def test_collectives_on_two_streams_are_ordered_if_they_share_memory(job):
    def check(_):
        x, first, second = own_values(), torch.cuda.Stream(), torch.cuda.Stream()
        dist.all_reduce(x.clone())
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            spin()
            dist.all_reduce(x)
        with torch.cuda.stream(second):
            dist.all_reduce(x[::2])  # Its copy must not be taken before the first sum is there.
            assert x[:3].tolist() == [200, 102, 208]

    job(2, check)


def test_a_barrier_waits_for_the_current_stream_and_for_earlier_work(job):
    def check(rank):
        dist.all_reduce(x := own_values())
        spin()
        dist.barrier()
        assert torch.cuda.current_stream().query()
        with torch.cuda.stream(torch.cuda.Stream()):
            spin()
            work = dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert work.is_completed() and x[0].item() == 200

    job(2, check)


@pytest.mark.parametrize("after_a_collective", [False, True])
def test_messages_that_are_not_batched(job, after_a_collective):
    def check(rank):
        x, other = own_values(1 << 20), 1 - rank
        if rank == 2:
            return dist.all_reduce(x) if after_a_collective else None
        if after_a_collective:
            dist.all_reduce(x.clone())
        y = torch.empty(1 << 21, device="cuda")[::2]
        for calls in [(dist.isend, x), (dist.irecv, y)], [(dist.irecv, y), (dist.isend, x)]:
            y.zero_()
            for work in [call(tensor, other) for call, tensor in calls]:
                work.wait()
            assert y[1].item() == 1 + 100 * other

    job(3, check)


def test_memory_that_is_not_the_allocators_is_kept(job):
    dropped = multiprocessing.Event()

    def check(rank):
        gathered = torch.empty(2000, device="cuda").fill_(-7.5)
        dist.all_gather_into_tensor(gathered, own_values())
        if rank == 1:
            dropped.wait()
        work = dist.all_gather_into_tensor(gathered.fill_(0), torch.from_dlpack(own_values()), async_op=True)
        squatters = [torch.full((1000,), -7.5, device="cuda") for _ in range(10)]
        dropped.set()
        work.wait()
        assert gathered[1::1000].tolist() == [1, 101] and squatters[0][1].item() == -7.5

    job(2, check)


def test_the_future_of_a_batch_orders_its_waiter(job):
    def check(_):
        group, x = dist.group.WORLD, own_values()
        dist.all_reduce(x.clone())
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            spin()
            group._start_coalescing(x.device)
            group.allreduce(x)
            future = group._end_coalescing(x.device).get_future()
        assert future.wait()[0][:2].tolist() == [100, 102]

    job(2, check)


@pytest.fixture
def after_a_death(job):
    """Rank 0 queues a sum and a use of it. Rank 1 dies instead, and rank 0 goes on with a function of those two."""
    queued = multiprocessing.Event()

    def run(function, follows=True, status=0):
        def check(rank):
            dist.all_reduce(x := own_values())
            x.add(1).cpu()
            if rank == 1:
                queued.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            work = dist.all_reduce(x, async_op=True)
            if follows:
                work.wait()
            used = x.add(1)
            queued.set()
            function(work, used)

        job(2, check, victim=1, status=status)

    return run


def test_a_failure_holds_the_stream_until_the_group_is_aborted(after_a_death):
    def check(work, _):
        for call in lambda: work.wait(timedelta(seconds=60)), dist.barrier:
            with pytest.raises(tutti.PeerError) as caught:
                call()
            assert caught.value.rank == 1
        assert not torch.cuda.current_stream().query()
        dist.group.WORLD.abort()
        torch.cuda.synchronize()

    after_a_death(check)


def test_ending_a_failed_group_gives_no_wrong_data_to_another(job):
    """As under HSDP, rank 0 sums with rank 1 in one group, and then sums the result with rank 2 in another."""
    queued = multiprocessing.Event()

    def check(rank):
        shards, replicas, x = dist.new_group([0, 1]), dist.new_group([0, 2]), own_values()
        groups = [[shards, replicas], [shards], [replicas]][rank]
        for group in groups:
            dist.all_reduce(x, group=group)
        torch.cuda.synchronize()
        if rank == 1:
            queued.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        for group in groups:
            work = dist.all_reduce(x, group=group, async_op=True)
            if rank == 0:
                work.wait()
        if rank == 0:
            queued.set()
            with pytest.raises(tutti.PeerError):
                dist.barrier(shards)
            shards.abort()
        with pytest.raises(tutti.Error):
            work.wait(timedelta(seconds=60))
        replicas.abort()
        dist.group.WORLD.abort()

    job(3, check, victim=1)


def test_a_program_that_needs_the_result_is_ended(after_a_death, capfd):
    after_a_death(lambda _, used: print("wrong data:", used.cpu(), flush=True), status=1)
    printed = capfd.readouterr()
    assert "wrong data" not in printed.out and "it died" in printed.err and "TORCH_NCCL_BLOCKING_WAIT" in printed.err


def test_no_wrong_data_gets_past_work_that_nobody_waits_for(after_a_death, capfd):
    after_a_death(lambda *_: print("wrong data:", torch.cuda.synchronize(), flush=True), follows=False, status=1)
    assert "wrong data" not in capfd.readouterr().out


def test_destroying_the_group_raises_a_failure_that_no_call_has(after_a_death):
    def check(*_):
        with pytest.raises(tutti.PeerError):
            dist.destroy_process_group()

    after_a_death(check)


@pytest.mark.parametrize("blocking_wait", [False, True])
def test_a_wait_that_blocks_raises_the_failure_and_holds_nothing(after_a_death, monkeypatch, blocking_wait):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", str(int(blocking_wait)))

    def check(work, _):
        with pytest.raises(tutti.PeerError) as caught:
            work.wait() if blocking_wait else work.wait(timedelta(seconds=60))
        assert caught.value.rank == 1
        torch.cuda.synchronize()

    after_a_death(check, follows=False)
