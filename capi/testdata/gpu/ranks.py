"""Starts the ranks of a job on GPU 0. They are forked, so the process that starts them must not use CUDA."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 600

forking = multiprocessing.get_context("fork")


def run(function: Callable[[int, Callable[[], None]], None], backend: str, hosts: list[int], victim: int = -1) -> None:
    """Calls a function in each rank, with its rank and a function that makes the process group.

    Each rank pretends to be on the host that its entry gives. The victim must die of SIGKILL, and all others succeed.
    """

    def rank_main(rank: int, store: Path) -> None:
        if len(set(hosts)) > 1:
            os.environ["TUTTI_HOST_ID"] = f"host{hosts[rank]}"
        torch.set_num_threads(1)
        function(rank, lambda: dist.init_process_group(backend, store.as_uri(), world_size=len(hosts), rank=rank))
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        ranks = [forking.Process(target=rank_main, args=(rank, Path(folder, "store"))) for rank in range(len(hosts))]
        for process in ranks:
            process.start()
        try:
            _await_all(ranks, victim)
        finally:
            for process in ranks:
                process.kill()


def _await_all(ranks: list[multiprocessing.context.ForkProcess], victim: int) -> None:
    waiting = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while waiting:
        ended = multiprocessing.connection.wait(waiting, PATIENCE)
        if not ended:
            sys.exit(f"ranks {sorted(waiting.values())} hang")
        for rank in map(waiting.pop, ended):
            ranks[rank].join()
            if ranks[rank].exitcode != (-signal.SIGKILL if rank == victim else 0):
                sys.exit(f"rank {rank} has ended with status {ranks[rank].exitcode}")
