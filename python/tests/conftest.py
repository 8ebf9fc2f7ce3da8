"""Ranks are forked from the test's process, which therefore must never call tutti or CUDA itself."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket

import pytest

PATIENCE = 180


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tensors are: cpu or cuda")


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def gpu(device: str) -> None:
    if device != "cuda":
        pytest.skip("it needs --device cuda")


@pytest.fixture(autouse=True, scope="session")
def adapter():
    """Builds it if need be, so that no rank seems to hang. That makes no call of the library."""
    from tutti.torch._build import find_or_build

    find_or_build()


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("TUTTI_", "NCCL_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "TUTTI_IFACE": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_CONF_FILE": os.devnull,
        "OMP_NUM_THREADS": "1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def processes():
    """Runs a function of the rank in some processes. The victim kills itself."""
    started = []

    def run(count, function, victim=None, status=0):
        waiting = {}
        for rank in range(count):
            started.append(process := multiprocessing.get_context("fork").Process(target=function, args=(rank,)))
            process.start()
            waiting[process.sentinel] = rank, process
        while waiting:
            ended = multiprocessing.connection.wait(waiting, PATIENCE)
            assert ended, "a rank hangs"
            for rank, process in map(waiting.pop, ended):
                process.join()
                assert process.exitcode == (-signal.SIGKILL if rank == victim else status)

    yield run
    for process in started:
        process.kill()


@pytest.fixture
def job(processes, tmp_path, device):
    """Is processes for ranks that have a default process group."""
    import torch
    import torch.distributed as dist

    def run(count, function, victim=None, status=0, on_cpu=False):
        def rank_main(rank):
            torch.set_num_threads(1)
            dist.init_process_group("tutti", init_method=f"file://{tmp_path}/store", rank=rank, world_size=count)
            if device == "cuda" and not on_cpu:
                torch.cuda.set_device(0)
            function(rank)
            dist.destroy_process_group()

        processes(count, rank_main, victim, status)

    return run


@pytest.fixture
def free_address():
    """A port that is bound and not listened on can be had only by one who asks for it."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
