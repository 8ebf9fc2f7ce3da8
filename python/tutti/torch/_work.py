"""Work in progress, and the lanes on which it waits to start."""

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._comm import Comm
from .._errors import Error, PeerError, Timeout
from .._library import SLICE_MS
from .._ops import Op
from .._request import Request
from ._staging import Staging
from ._threads import Job, Worker, interrupts


class Lane:
    """A communicator, which may yet have to be made, and the work that waits for that or for its GPU."""

    def __init__(self, ranks: Sequence[int], comm: Comm | Callable[[], Comm]) -> None:
        self.ranks = ranks  # as the whole job numbers them
        self._comm = comm
        self._failure: Exception | None = None
        self._closed = False
        self._last_collective: Request | None = None
        self._starter = Worker()

    def submit(
        self, work: "Work", ops: Sequence[Op], timeout: float, ready: torch.cuda.Event | None, awaited: bool
    ) -> None:
        """A caller who is about to wait does the work itself."""

        def start(comm: Comm, attend_ms: int) -> None:
            try:
                request = comm._start(ops, timeout, attend_ms)
            except PeerError as error:
                work.begin(renumbered(error, self.ranks))
                return
            if work.peer is None:
                self._last_collective = request
            work.begin(request)

        def start_later() -> None:
            try:
                comm = self._connect()
                if ready:
                    ready.synchronize()
                start(comm, 0)
            except Exception as error:
                work.begin(error)

        if ready and awaited:
            ready.synchronize()
        if isinstance(self._comm, Comm) and self._starter.idle() and (ready is None or ready.query()):
            start(self._comm, SLICE_MS if awaited else 0)
        else:
            self._starter.add(start_later)

    def drain(self) -> None:
        """Waits for the collectives, which end in order."""
        self._starter.drain()
        if self._last_collective:
            with contextlib.suppress(Error):  # which is its work's to report
                self._last_collective.wait()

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
        self,
        staging: Staging,
        outputs: list[Tensor],
        ranks: Sequence[int],
        peer: int | None,
        watch: Callable[[Job, Job], None],
    ) -> None:
        super().__init__()
        self._staging, self._outputs, self._ranks, self.peer, self._watch = staging, outputs, ranks, peer, watch
        self._request: Request | Exception | None = None
        self._future: Future[list[Tensor]] | None = None
        self._cancelled = False
        self._finishing, self._unbegun = threading.Lock(), threading.Lock()
        self._unbegun.acquire()

    def begin(self, request: Request | Exception) -> None:
        self._request = request
        self._unbegun.release()
        if self._cancelled:
            self._cancel()

    def _cancel(self) -> None:
        self._cancelled = True
        if isinstance(self._request, Request):
            self._request.cancel()

    def _begins_within(self, seconds: float) -> bool:
        try:
            if self._request is None and self._unbegun.acquire(timeout=seconds):
                self._unbegun.release()
        except BaseException:
            self._cancel()
            raise
        return self._request is not None

    def _source_rank(self) -> int | None:
        return self.peer

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        self._begins_within(seconds or -1)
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
            device = self._staging.device
            gpus = [device] if device and device.type == "cuda" else []
            ended: Future[None] = Future(devices=[*gpus])
            self._future, before = ended.then(lambda _: self.result()), interrupts.count()

            def await_end() -> None:
                self._begins_within(-1)
                while isinstance(self._request, Request) and not self._request._poll(SLICE_MS):
                    if interrupts.count() > before:
                        self._cancel()

            def complete() -> None:
                with torch.cuda.device(gpus[0]) if gpus else contextlib.nullcontext():
                    ended.set_result(None)

            self._watch(await_end, complete)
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
