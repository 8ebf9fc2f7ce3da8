"""A scheduler for tests, which forks workers, gives them a directory to meet in, and replaces those that are killed."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

# The workers inherit these, which take seconds to import.
import torch._dynamo  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
from tutti.elastic import JobOver

PATIENCE = 180


class Cluster:
    """A worker is a function of its slot. What it returns is kept, and so is what it raises and what it logs."""

    def __init__(self, directory: Path):
        self.directory, self.running, self.jobs = directory, {}, 0

    def start(self, worker, size, *, hosts=1, respawn=True, **environment):
        self.jobs += 1
        self.worker, self.hosts, self.size, self.respawn = worker, hosts, size, respawn
        self.output = self.directory / f"job {self.jobs}"
        self.output.mkdir()
        self.statuses = []
        self.environment = {
            "TUTTI_RENDEZVOUS": f"file://{self.output}/rendezvous",
            "TUTTI_REPRODUCIBLE": "1",
            "WORLD_SIZE": str(size),
            **environment,
        }
        for slot in range(size):
            self.spawn(slot)

    def spawn(self, slot):
        process = multiprocessing.get_context("fork").Process(target=self._main, args=(slot,))
        process.start()
        self.running[process.sentinel] = slot, process
        return process

    def _main(self, slot):
        os.setpgid(0, 0)
        os.environ.update(self.environment, RANK=str(slot))
        if self.hosts > 1:
            os.environ["TUTTI_HOST_ID"] = f"host{slot * self.hosts // self.size}"
        torch.set_num_threads(1)
        sys.stderr = open(self.output / "log", "a", buffering=1)
        os.dup2(sys.stderr.fileno(), 2)
        logging.basicConfig(force=True, level=logging.WARNING)
        try:
            result = self.worker(slot)
            if torch.distributed.is_initialized():  # A forked process runs no exit handlers, and would seem to die.
                torch.distributed.destroy_process_group()
        except JobOver:
            return
        except Exception as error:
            traceback.print_exc()
            (self.output / f"error {os.getpid()}").write_text(f"{type(error).__name__}: {error}")
            sys.exit(1)
        (self.output / f"result {os.getpid()}").write_bytes(pickle.dumps(result))

    def poll(self, seconds):
        """Reports whether any worker has ended."""
        ended = multiprocessing.connection.wait(self.running, seconds)
        for slot, process in map(self.running.pop, ended):
            process.join()
            self.statuses.append(process.exitcode)
            if self.respawn and process.exitcode == -signal.SIGKILL:
                self.spawn(slot)
        return bool(ended)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.running and time.monotonic() < deadline, self.log()
            self.poll(0.01)

    def wait(self):
        while self.running:
            assert self.poll(PATIENCE), f"a worker hangs\n{self.log()}"

    def run(self, worker, size, **options):
        """Returns the workers' results, none of which may have raised."""
        self.start(worker, size, **options)
        return self.results()

    def results(self):
        self.wait()
        assert not self.errors() and set(self.statuses) <= {0, -signal.SIGKILL}, self.log()
        return [pickle.loads(path.read_bytes()) for path in self.output.glob("result *")]

    def fail(self, worker, size, **options):
        """Returns what the workers have raised."""
        self.start(worker, size, **options)
        self.wait()
        assert not list(self.output.glob("result *")), self.log()
        return self.errors()

    def first_error(self, worker, size, **options):
        """Returns what a worker has raised, and leaves the others waiting for its replacement."""
        self.start(worker, size, **options)
        self.wait_until(lambda: 1 in self.statuses)
        return next(filter(None, self.errors()))

    def errors(self):
        return [path.read_text() for path in self.output.glob("error *")]

    def log(self):
        return (self.output / "log").read_text() if (self.output / "log").exists() else ""

    def signal(self, number, slots=None, with_children=False):
        for slot, process in self.running.values():
            if slots is None or slot in slots:
                (os.killpg if with_children else os.kill)(process.pid, number)

    def once(self, event):
        """Is for workers. It is true for the first of them to ask."""
        try:
            (self.output / f"once {event}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def has_happened(self, event):
        return (self.output / f"once {event}").exists()

    def wait_until_happened(self, event):
        """Is for workers."""
        deadline = time.monotonic() + PATIENCE
        while not self.has_happened(event):
            assert time.monotonic() < deadline, event
            time.sleep(0.01)
