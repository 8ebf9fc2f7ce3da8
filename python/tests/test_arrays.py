"""What needs no PyTorch."""

import array
import http.client
import multiprocessing
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import tutti
from tutti import elastic, transfer


@pytest.fixture
def ranks(processes, device):
    ids = multiprocessing.SimpleQueue()

    def run(size, function, victim=None):
        def rank_main(rank):
            for id in [tutti.new_id()] * size if rank == 0 else []:
                ids.put(id)
            with tutti.init(ids.get(), size, rank, device=0 if device == "cuda" else None, timeout=60) as comm:
                function(comm)

        processes(size, rank_main, victim)

    return run


def test_collectives_on_arrays_and_other_buffers(ranks):
    def check(comm):
        rank, own = comm.rank, np.arange(4, dtype=np.int16) + 10 * comm.rank
        rows = np.zeros((7, 4), np.int16)
        comm.do(
            tutti.all_reduce(rows[0], own),
            tutti.reduce(rows[1] if rank else None, own, "min", root=1),
            tutti.reduce_scatter(rows[2, :2], own, 2),
            tutti.all_gather(rows[3], own[: 1 + 2 * rank], counts=[1, 3]),
            tutti.all_to_all(rows[4], own),
            tutti.gather(rows[5], own[:2], root=0),
            tutti.scatter(rows[6, :2], own, root=1),
            tutti.barrier(),
        )
        assert (
            rows.tolist()
            == [
                [
                    [10, 12, 14, 16],
                    [0, 0, 0, 0],
                    [20, 24, 0, 0],
                    [0, 10, 11, 12],
                    [0, 1, 10, 11],
                    [0, 1, 10, 11],
                    [10, 11, 0, 0],
                ],
                [
                    [10, 12, 14, 16],
                    [0, 1, 2, 3],
                    [28, 32, 0, 0],
                    [0, 10, 11, 12],
                    [2, 3, 12, 13],
                    [0, 0, 0, 0],
                    [12, 13, 0, 0],
                ],
            ][rank]
        )
        text, numbers, flags, waves = (
            bytearray(2),
            array.array("d", [rank]),
            np.array([True, rank, False], bool),
            np.array([1 + 2j]),
        )
        request = comm.start(
            tutti.recv(text, 1 - rank),
            tutti.send(b"r%d" % rank, 1 - rank),
            *(tutti.all_reduce(x, x) for x in (numbers, flags, waves)),
        )
        request.wait()
        assert (text, numbers[0], flags.view(np.uint8).tolist(), waves[0]) == (
            b"r%d" % (1 - rank),
            1,
            [1, 1, 0],
            2 + 4j,
        )

    ranks(2, check)


def test_bad_arguments_run_nothing(ranks):
    def check(comm):
        x = np.ones(4)
        for words, op in {
            "contiguous": lambda: tutti.all_reduce(x[::2], x[::2]),
            "Python objects": lambda: tutti.send(x.astype(object), 0),
            "read-only": lambda: tutti.recv(b"abc", 0),
            "buffer protocol": lambda: tutti.send([1], 0),
            "float64 and float32": lambda: tutti.all_reduce(x, x.astype(np.float32)),
            "format >d": lambda: tutti.all_reduce(y := x.astype(">f8"), y),
            "no reduction 'mean'": lambda: tutti.all_reduce(x, x, "mean"),
            "3 counts for 2 ranks": lambda: tutti.all_gather(x, x[:1], counts=[1, 1, 2]),
            "rank is 4294967296": lambda: tutti.send(x, 1 << 32),
            "AllGather": lambda: tutti.all_gather(x, np.ones(3)),
        }.items():
            with pytest.raises(tutti.InvalidArgument, match=words):
                comm.do(tutti.all_reduce(x, x), op())
        comm.do(tutti.all_reduce(x, x))
        assert x[0] == 2

    ranks(2, check)


def test_survivors_repair(ranks):
    met = multiprocessing.Barrier(3)

    def check(comm):
        with comm.split(comm.rank % 2) as half:
            assert half.size == 2 - comm.rank % 2
        met.wait()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tutti.PeerError) as caught:
            comm.do(tutti.barrier())
        assert pickle.loads(pickle.dumps(caught.value)).rank == 1
        with comm.repair() as repaired:
            repaired.do(tutti.all_reduce(x := np.ones(1), x))
            assert x[0] == 2

    ranks(3, check, victim=1)


def test_ctrl_c_ends_every_kind_of_wait(processes, monkeypatch):
    monkeypatch.setenv("TUTTI_SECRET", "a secret")

    def check(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait in (
            lambda: tutti.init(tutti.new_id(), 2, 0),
            lambda: elastic.Group(bytes, print, min_size=2).step(print, print),
            lambda: transfer.Agent("127.0.0.1:0").next_event(),
        ):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()

    processes(1, check)


def test_an_error_of_computes_own_comes_back_as_it_is(processes, monkeypatch):
    monkeypatch.setenv("TUTTI_SECRET", "a secret")

    def check(_):
        with elastic.Group(bytes, print) as group:
            assert group.step(lambda comm: comm.size, list) == 1 and group.steps == 1
            with pytest.raises(ZeroDivisionError):
                group.step(lambda comm: 1 / comm.rank, pytest.fail)
            with pytest.raises(tutti.Error, match="left"):
                group.step(print, print)

    processes(1, check)


class OnDevice:
    """Shows nothing of a tensor but the interface."""

    def __init__(self, values):
        import torch

        self.tensor = torch.tensor(values, dtype=torch.uint8, device="cuda")
        self.__cuda_array_interface__ = {**self.tensor.__cuda_array_interface__, "stream": 1}
        self.tolist = self.tensor.tolist


def test_transfers_and_the_cuda_array_interface(ranks, device):
    def check(comm):
        new = OnDevice if device == "cuda" else lambda values: np.array(values, np.uint8)
        comm.do(tutti.all_reduce(data := new([1, 2, 3, 4]), data))
        with transfer.Agent("127.0.0.1:0", "s") as owner, transfer.Agent("127.0.0.1:0", "s") as user:
            cache = owner.register("cache", data, "writable", transfer.Layout(1, 4, 1))
            own = user.register("own", copy := new([0, 0]), layout=transfer.Layout(1, 2, 1))
            user.link(cache.handle.peer)
            user.pull(own, user.lookup(owner.address, "cache"), [transfer.Range(0, 2, 2)]).wait()
            with cache.grant("writable", [0]) as grant:
                user.push(grant.handle, own, transfer.Blocks([0], [1]), note=b"a\0b").wait()
            assert (copy.tolist(), data.tolist()) == ([6, 8], [8, 4, 6, 8])
            assert [owner.next_event(60).note for _ in range(2)] == [b"", b"a\0b"] and owner.next_event(0) is None
            with pytest.raises(tutti.PeerError) as caught:
                user.push(grant.handle, own, transfer.Blocks([0], [0])).wait()
            assert caught.value.reason == "revoked"
            with pytest.raises(tutti.InvalidArgument, match="read-only"):
                user.pull(user.register("fixed", b"ab"), cache.handle, [(0, 0, 1)])
            user.unlink(owner.address)

    ranks(2, check)


def test_device_arrays_are_refused_without_a_gpu(processes):
    class Array:
        __cuda_array_interface__ = {"shape": (2, 2), "typestr": "<f4", "data": (4096, False), "version": 3}

    def check(_):
        with tutti.init(tutti.new_id(), 1, 0) as comm, pytest.raises(tutti.InvalidArgument, match="no GPU"):
            comm.do(tutti.all_reduce(x := Array(), x))
        Array.__cuda_array_interface__["strides"] = (4, 8)
        with pytest.raises(tutti.InvalidArgument, match="contiguous"):
            tutti.send(x, 0)

    processes(1, check)


def test_members_meet_through_a_directory_and_serve_metrics(processes, monkeypatch, tmp_path):
    monkeypatch.setenv("TUTTI_RENDEZVOUS", f"file://{tmp_path}")

    def check(rank):
        address = f"127.78.{os.getpid() // 250 % 250}.{1 + os.getpid() % 250}"  # of its own, so that the port is free
        os.environ["TUTTI_METRICS"] = f"{address}:9400"
        with elastic.Group(bytes, len, min_size=2, timeout=60) as group:
            assert group.step(lambda comm: comm.size, list) == 2
        (server := http.client.HTTPConnection(address, 9400)).request("GET", "/metrics")
        assert b'tutti_operations_total{operation="Agree",outcome="success"}' in server.getresponse().read()

    processes(2, check)
