"""However a group ends, its ranks exit cleanly and nothing that was sent is lost. Each program also runs on Gloo."""

import multiprocessing
import subprocess
import sys
import textwrap
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti

BACKENDS = ["tutti", "gloo"]


@pytest.fixture
def program(tmp_path, device):
    """Runs a script on two ranks, each an interpreter of its own, and returns what they have printed."""

    def run(backend, text, status=0):
        preamble = f"""
            import atexit, sys, torch, torch.distributed as dist
            rank, device = int(sys.argv[1]), {device if backend == "tutti" else "cpu"!r}
            x = torch.arange(300_000.0, device=device) + 100 * rank
            def init():
                dist.init_process_group({backend!r}, init_method="file://{tmp_path}/store", rank=rank, world_size=2)
                dist.all_reduce(x.clone())
            signals = dist.FileStore("{tmp_path}/signals", -1)
        """
        script = textwrap.dedent(preamble) + textwrap.dedent(text)
        ranks = [
            subprocess.Popen([sys.executable, "-c", script, str(rank)], stdout=subprocess.PIPE, text=True)
            for rank in range(2)
        ]
        try:
            printed = [rank.communicate(timeout=120)[0].strip() for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        assert [rank.returncode for rank in ranks] == [status] * 2
        return printed

    return run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ending", ["abort", "shutdown"])
def test_a_group_is_destroyed_after_it_has_ended(job, device, backend, ending):
    summed = multiprocessing.Barrier(2)

    def check(rank):
        group = dist.new_group(backend=backend)
        dist.all_reduce(x := torch.tensor([1 + rank], device=device if backend == "tutti" else "cpu"), group=group)
        assert x.item() == 3
        summed.wait()
        getattr(group, ending)()
        if backend == "tutti":
            with pytest.raises(tutti.Error, match="has been (aborted|destroyed)"):
                dist.all_reduce(x, group=group)
        dist.destroy_process_group(group)

    job(2, check)


def test_abort_ends_the_work_that_is_pending(job, device):
    summed, aborted = multiprocessing.Barrier(2), multiprocessing.Event()

    def check(rank):
        dist.all_reduce(x := torch.ones(1, device=device))
        assert x.item() == 2
        summed.wait()
        if rank == 0:
            works = [dist.irecv(x.clone(), 1), *(dist.all_reduce(x, async_op=True) for _ in range(3))]
            dist.group.WORLD.abort()
            for work in works:
                with pytest.raises(tutti.Error, match="aborted"):
                    work.wait(timedelta(seconds=60))
            aborted.set()
        aborted.wait()

    job(2, check)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_exit_handler_from_before_init_may_use_and_destroy_the_group(program, backend):
    script = """
        def finish():
            dist.all_reduce(x)
            print(x[1].item())
            dist.destroy_process_group()
            print("destroyed")
        atexit.register(finish)
        init()
    """
    assert program(backend, script) == ["102.0\ndestroyed"] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_are_destroyed_with_a_receive_that_is_never_matched(job, device, backend):
    def check(rank):
        x = torch.tensor([1 + rank], device=device if backend == "tutti" else "cpu")
        for _ in range(2):
            group = dist.new_group(backend=backend)
            dist.all_reduce(y := x.clone(), group=group)
            assert y.item() == 3
            unmatched = dist.irecv(x, 1 - rank, group)
            dist.barrier(group)
            dist.destroy_process_group(group)
            group.shutdown()
            del unmatched

    job(2, check)


def test_an_unmatched_receive_does_not_fail_a_slower_rank(job):
    destroyed = multiprocessing.Event()

    def check(rank):
        group, x = dist.new_group(), torch.tensor([1 + rank])
        if rank == 0:
            dist.irecv(x.clone(), 1, group)
        else:
            destroyed.wait()
        dist.broadcast(x, 0, group)
        dist.destroy_process_group(group)
        destroyed.set()
        assert x.item() == 1

    job(2, check)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
def test_a_root_that_exits_delivers_its_broadcast(program, backend, ending):
    if (backend, ending) == ("gloo", "pass") and torch.__version__ >= "2.14":
        pytest.skip("this PyTorch's Gloo delivers it only if its group is destroyed")
    script = f"""
        init()
        x = x.repeat(50)
        if rank == 0:
            dist.broadcast(x, 0, async_op=True)
            signals.set("leaving", "")
            {ending}
        else:
            signals.wait(["leaving"])
            __import__("time").sleep(1.5)  # That is longer than the library waits for operations that do not move.
            dist.broadcast(x, 0)
            print(x[-1].item())
            dist.destroy_process_group()  # Gloo's worker aborts a process that exits before it has dropped x.
    """
    assert program(backend, script) == ["", "299999.0"]


def test_ranks_exit_with_a_receive_that_is_never_matched(program):
    script = """
        init()
        dist.irecv(x.cpu(), 1 - rank).get_future().then(lambda _: print("ended"))
        dist.barrier()
    """
    assert program("tutti", script) == ["ended"] * 2


def test_ranks_exit_while_a_daemon_thread_waits(program):
    script = """
        import threading
        init()
        work = dist.irecv(x.cpu(), 1 - rank)
        waiting = threading.Event()
        threading.Thread(target=lambda: (waiting.set(), work.wait()), daemon=True).start()
        waiting.wait()
        dist.barrier()
    """
    program("tutti", script)


def test_an_uncaught_exception_does_not_wait_for_pending_work(program):
    script = """
        init()
        group = dist.new_group()
        dist.all_reduce(x.cpu(), group=group if rank else None, async_op=True)
        raise ValueError
    """
    program("tutti", script, status=1)
