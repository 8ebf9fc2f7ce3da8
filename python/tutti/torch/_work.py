"""Work in progress, and the threads that start and finish it where its caller should not wait."""

import copy
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._comm import Comm
from .._errors import Error, InvalidArgument, PeerError, Timeout
from .._library import SLICE_MS
from .._ops import Op
from .._request import Request
from ._staging import Staging


class Worker:
    """Runs jobs in order, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="tutti", daemon=True)
        self._starting = threading.Lock()

    def idle(self) -> bool:
        return self._jobs.unfinished_tasks == 0

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._starting.acquire(blocking=False):
            self._thread.start()

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # and with it the tensors
            self._jobs.task_done()

    def close(self) -> None:
        """Waits for the thread, which would abort the interpreter if that ended while it is in PyTorch."""
        self._jobs.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()


class Lane:
    """A communicator, which may yet have to be made, and the work that waits for that or for its GPU."""

    def __init__(self, ranks: Sequence[int], comm: Comm | Callable[[], Comm]) -> None:
        self.ranks = ranks  # as the whole job numbers them
        self._comm = comm
        self._failure: Exception | None = None
        self._closed = False
        self._starter = Worker()

    def submit(
        self, work: "Work", ops: Sequence[Op], timeout: float, ready: torch.cuda.Event | None, awaited: bool
    ) -> None:
        """A caller who is about to wait does the work itself."""
        if ready and awaited:
            ready.synchronize()
        if isinstance(self._comm, Comm) and self._starter.idle() and (ready is None or ready.query()):
            try:
                work.begin(self._comm._start(ops, timeout, SLICE_MS if awaited else 0))
            except InvalidArgument:
                raise
            except Error as error:
                work.begin(renumbered(error, self.ranks))
            return

        def start() -> None:
            try:
                comm = self._connect()
                if ready:
                    ready.synchronize()
            except Exception as error:
                work.begin(error)
                return
            try:
                work.begin(comm.start(*ops, timeout=timeout))
            except Exception as error:
                work.begin(renumbered(error, self.ranks))

        self._starter.add(start)

    def _connect(self) -> Comm:
        if not isinstance(self._comm, Comm) and self._failure is None:
            try:
                self._comm = self._comm()
            except Exception as error:
                self._failure = error
        if isinstance(self._comm, Comm) and not self._closed:
            return self._comm
        raise copy.copy(self._failure) or Error("the process group has been destroyed")

    def close(self, end: Callable[[Comm], None]) -> None:
        self._closed = True
        self._starter.close()
        if isinstance(self._comm, Comm):
            end(self._comm)


def renumbered(error: Exception, ranks: Sequence[int]) -> Exception:
    """Returns an error that names the failed rank as the whole job does."""
    if not isinstance(error, PeerError) or error.rank is None or ranks[error.rank] == error.rank:
        return error
    named = PeerError(f"global rank {ranks[error.rank]} failed; in the numbers of its group: {error}")
    named.rank = ranks[error.rank]
    return named


class Work(dist.Work):
    """wait blocks the host, for CUDA tensors too. So a failure is raised before its tensors can be used."""

    def __init__(
        self, staging: Staging, outputs: list[Tensor], ranks: Sequence[int], watch: Callable[[Callable[[], None]], None]
    ) -> None:
        super().__init__()
        self._staging, self._outputs, self._ranks, self._watch = staging, outputs, ranks, watch
        self._request: Request | Exception | None = None
        self._future: Future[list[Tensor]] | None = None
        self._finishing, self._unbegun = threading.Lock(), threading.Lock()
        self._unbegun.acquire()

    def begin(self, request: Request | Exception) -> None:
        self._request = request
        self._unbegun.release()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if self._request is None and self._unbegun.acquire(timeout=seconds or -1):
            self._unbegun.release()
        if not isinstance(self._request, Request):
            raise self._request or Timeout(f"the work has not begun within {timeout}")
        try:
            self._request.wait(seconds)
        except PeerError as error:
            raise renumbered(error, self._ranks) from None
        with self._finishing:
            self._staging.finish()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        done = self._request is not None and (isinstance(self._request, Exception) or self._request.done())
        if done:
            self._outcome()
        return done

    def exception(self) -> Exception | None:
        return self._outcome() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _outcome(self) -> Exception | None:
        try:
            self.wait()
        except Exception as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            # Only an exception from a callback reaches PyTorch's C++ as an error.
            ended: Future[None] = Future()
            self._future = ended.then(lambda _: self.result())

            def complete() -> None:
                self._outcome()
                ended.set_result(None)

            self._watch(complete)
        return self._future


class Works(dist.Work):
    """Some work as one."""

    def __init__(self, parts: list[Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)
