"""The threads that start and finish work where its caller should not wait.

Each is joined before the interpreter ends, which would abort if one were still in PyTorch.
"""

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable

Job = Callable[[], None]


class Threads:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def spawn(self, job: Job) -> None:
        with self._lock:
            (thread := threading.Thread(target=job, name="tutti", daemon=True)).start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self) -> None:
        while others := [each for each in self._threads if each.is_alive() and each is not threading.current_thread()]:
            others[0].join()


class Worker(Threads):
    """Runs jobs in order. What follows one holds up no other, since a callback may wait for a later future."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs: queue.Queue[tuple[Job, Job | None] | None] = queue.Queue()
        self._turn, self._hiring = threading.Lock(), threading.Lock()
        self._free = 0  # threads that run jobs, or wait to

    def idle(self) -> bool:
        return self._jobs.unfinished_tasks == 0

    def drain(self) -> None:
        self._jobs.join()

    def add(self, job: Job, then: Job | None = None) -> None:
        self._jobs.put((job, then))
        self._count(0)

    def _count(self, change: int) -> None:
        with self._hiring:
            self._free += change
            if self._free == 0:
                self._free = 1
                self.spawn(self._run)

    def _run(self) -> None:
        while self._run_one():
            pass
        self._jobs.put(None)

    def _run_one(self) -> bool:
        with self._turn:
            if (entry := self._jobs.get()) is None:
                return False
            job, then = entry
            job()
            self._jobs.task_done()
        if then:
            self._count(-1)
            then()
            self._count(+1)
        return True

    def close(self) -> None:
        self._jobs.put(None)
        self.join()


class _Interrupts:
    """Counts Ctrl-C for other threads. The main one runs no handler while DDP waits for a future in C++."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._count = 0

    def listen(self) -> None:
        if self._pipe is None and threading.current_thread() is threading.main_thread():
            self._pipe, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(taken)

    def count(self) -> int:
        with contextlib.suppress(BlockingIOError):
            while self._pipe is not None and (numbers := os.read(self._pipe, 4096)):
                self._count += (
                    signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is signal.default_int_handler
                )
        return self._count


interrupts = _Interrupts()
