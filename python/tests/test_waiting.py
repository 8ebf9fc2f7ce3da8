import multiprocessing
import os
import signal
import threading
import time
import warnings
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import tutti


def test_work_goes_on_while_its_caller_does_something_else(job):
    polled, summed = multiprocessing.Event(), multiprocessing.Event()

    def check(rank):
        x, note = torch.ones(1 << 22), torch.zeros(1)
        if rank == 1:
            polled.wait()
            dist.all_reduce(x)
            summed.wait()
            dist.send(note + 5, 0)
            return
        late, work = dist.irecv(note, 1).get_future(), dist.all_reduce(x, async_op=True)
        assert not work.is_completed()
        with pytest.raises(tutti.Timeout):
            work.wait(timedelta(milliseconds=20))
        future = work.get_future().then(lambda done: summed.set() or done.value()[0][-1].item())
        polled.set()
        summed.wait()
        assert future.wait() == 2 and late.wait()[0].item() == 5 and work.is_completed()

    job(2, check)


def test_dropped_work_keeps_its_tensors(job):
    def check(rank):
        for tag in range(100):
            if rank == 0:
                dist.isend(torch.full((50_000,), tag), 1, tag=tag)
        dist.barrier()
        for tag in reversed(range(100 * rank)):
            dist.recv(x := torch.zeros(50_000, dtype=torch.int64), 0, tag=tag)
            assert (x == tag).all()
        dist.barrier()

    job(2, check)


def test_the_groups_timeout_names_who_is_late(job):
    over = multiprocessing.Event()

    def check(rank):
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.3))
        if rank == 0:
            with pytest.raises(TimeoutError, match="rank 1"):
                dist.all_reduce(torch.ones(1), group=group)
            over.set()
        over.wait()

    job(2, check)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_blocked_call_releases_the_gil_and_ends_on_ctrl_c(job, in_backward):
    over, met = multiprocessing.Event(), multiprocessing.Barrier(2)

    def check(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1)).sum()
        met.wait()
        if rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                interrupt = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
                if in_backward:
                    loss.register_hook(
                        lambda _: torch.autograd.Variable._execution_engine.queue_callback(interrupt.start)
                    )
                    with pytest.raises(RuntimeError, match="canceled"):
                        loss.backward()
                    time.sleep(10)  # Python's own handler runs at about the same time
                else:
                    interrupt.start()
                    dist.barrier()
            over.set()
        over.wait()

    job(2, check)


@pytest.mark.parametrize("how", ["wait", "future", "backward"])
def test_a_death_is_an_exception_with_its_rank(job, device, how, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    met = multiprocessing.Barrier(2)

    def check(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device), process_group=group)
        x = torch.ones(1, device=device)
        loss = model(x).sum()
        met.wait()
        if rank == 2:
            if os.fork() == 0:  # as a DataLoader's worker would
                time.sleep(1)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="(?s)global rank 2 failed.*it died") as caught:
            if how == "backward":
                loss.backward()
            work = dist.all_reduce(x, group=group, async_op=True)
            (work if how == "wait" else work.get_future()).wait()
        assert how != "wait" or caught.value.rank == 2

    job(3, check, victim=2)


def test_a_store_may_serve_again_and_hold_an_old_id(processes, tmp_path):
    warned = multiprocessing.Event()

    def new_store():
        return dist.FileStore(str(tmp_path / "store"), 100)

    def check(rank):
        store, warnings.showwarning = new_store(), lambda *_: warned.set()
        assert rank == 1 or warned.wait(60)
        for _ in range(3):
            dist.init_process_group("tutti", store=store, rank=rank, world_size=2)
            dist.all_reduce(x := torch.ones(1))
            assert x.item() == 2
            dist.destroy_process_group()

    processes(1, lambda _: new_store().set("0//cpu//id", tutti.new_id().hex()))
    processes(2, check)


@pytest.mark.parametrize("method", ["result", "synchronize"])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_wait_that_pytorch_enters_with_the_gil_releases_it(job, method):
    """Dropping the first tensor, which is NumPy's, takes the GIL."""
    called = multiprocessing.Event()

    def check(rank):
        if rank == 1:
            called.wait()
            time.sleep(0.2)
        dist.all_reduce(torch.from_numpy(np.arange(4.0)), async_op=True)
        work = dist.all_reduce(x := torch.tensor([1 + rank]), async_op=True)
        called.set()
        getattr(work, method)()
        assert x.item() == 3

    job(2, check, on_cpu=True)


def test_a_signals_handler_may_destroy_the_group_during_a_call(job):
    handling = multiprocessing.Event()

    def check(rank):
        group, x = dist.new_group(), torch.tensor([1 + rank])
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: (handling.set(), dist.destroy_process_group(group)))
            work = dist.all_reduce(x, group=group, async_op=True)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            work.wait()
        else:
            handling.wait()
            dist.all_reduce(x, group=group)
        assert x.item() == 3

    job(2, check)


def test_destroying_a_group_lets_its_collectives_finish(job):
    def check(rank):
        group = dist.new_group()
        time.sleep(0.7 * rank)
        dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
        dist.destroy_process_group(group)
        assert x.item() == 2

    job(2, check)
