"""The collectives that a future's callbacks call have one place in the order, however the ranks' timing differs."""

import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti


def own_tensors(count):
    """They are all of one size, so ranks that disagreed on the order would get wrong sums, and no error."""
    return [(torch.tensor([1.0, 2.0]) + dist.get_rank()) * 100**i for i in range(count)]


def assert_summed(tensors):
    assert [x.tolist() for x in tensors] == [[3 * 100**i, 5 * 100**i] for i in range(len(tensors))]


def start(x, group=None):
    return dist.all_reduce(x, group=group, async_op=True)


def summing(x, group=None):
    return lambda _: start(x, group).get_future().wait()


def attach_at_once(first, b, c):
    return first.get_future().then(summing(c)), start(b)


def attach_after_a_call(first, b, c):
    later = start(b)
    return first.get_future().then(summing(c)), later


def attach_to_an_earlier_future(first, b, c):
    future, later = first.get_future(), start(b)
    return future.then(summing(c)), later


def attach_within_a_callback(first, b, c):
    return first.get_future().then(lambda _: start(b).get_future().then(summing(c)).wait()), first


@pytest.mark.parametrize(
    "program", [attach_at_once, attach_after_a_call, attach_to_an_earlier_future, attach_within_a_callback]
)
def test_a_rank_whose_work_is_pending_has_the_order_of_one_whose_work_has_ended(job, program):
    called = multiprocessing.Event()

    def check(rank):
        a, b, c, last = tensors = own_tensors(4)
        if rank == 1:
            called.wait()
        first = start(a)
        if rank == 1:
            first.wait()
        waitables = *program(first, b, c), start(last)
        called.set()
        for each in waitables:
            each.wait()
        assert_summed(tensors)

    job(2, check)


@pytest.mark.parametrize("delay", ["sleep", "stop"])
def test_a_slow_callback_keeps_its_place(job, delay):
    called, pids = multiprocessing.Event(), multiprocessing.SimpleQueue()

    def stop_for_a_while():
        os.kill(pid := pids.get(), signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(pid, signal.SIGCONT)

    def check(rank):
        a, b, c = tensors = own_tensors(3)

        def callback(_):
            if rank == 0:
                pids.put(os.getpid())
                time.sleep(1.5 if delay == "sleep" else 0.1)
            dist.all_reduce(c)

        if rank == 1 and delay == "stop":
            threading.Thread(target=stop_for_a_while).start()
        if rank == 1:
            called.wait()
        waitables = start(a).get_future().then(callback), start(b)
        called.set()
        for each in waitables:
            each.wait()
        assert_summed(tensors)

    job(2, check)


def test_a_callback_may_wait_for_a_later_future(job, device):
    def check(_):
        a, b, c = (x.to(device) for x in own_tensors(3))
        first, second = start(a).get_future(), start(b).get_future()
        first.then(lambda _: (second.wait(), start(c).wait())).wait()
        assert_summed([a, b, c])

    job(2, check)


@pytest.mark.parametrize("ending", ["timeout", "abort"])
def test_a_callback_that_never_returns_is_no_hang(job, ending):
    called, ended = multiprocessing.Event(), multiprocessing.Event()

    def check(rank):
        group, (a, b) = dist.new_group(), own_tensors(2)
        if rank == 1:
            called.wait()
            dist.all_reduce(a, group=group)
            return ended.wait()
        if ending == "timeout":
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), group)
        first = start(a, group)
        first.get_future().then(lambda _: ended.wait())
        later = start(b, group)
        called.set()
        first.wait()
        if ending == "abort":
            group.abort()
        with pytest.raises(tutti.Error, match="callback.*Timed out" if ending == "timeout" else "aborted"):
            later.wait()
        ended.set()

    job(2, check)


def test_destroying_a_group_lets_its_callbacks_finish(job):
    called = multiprocessing.Event()

    def check(rank):
        group, (a, b) = dist.new_group(), own_tensors(2)
        if rank == 1:
            called.wait()
        start(a, group).get_future().then(lambda _: (time.sleep(0.2), group.allreduce(b)))
        called.set()
        dist.destroy_process_group(group)
        assert_summed([a, b])

    job(2, check)


def test_a_callback_may_destroy_its_group(job):
    called = multiprocessing.Event()

    def check(rank):
        group, (a, b) = dist.new_group(), own_tensors(2)
        if rank == 1:
            called.wait()
        first, _ = start(a, group), start(b, group)
        destroyed = first.get_future().then(lambda _: dist.destroy_process_group(group))
        first.get_future().then(lambda _: None)
        called.set()
        destroyed.wait()
        assert_summed([a, b])

    job(2, check)
