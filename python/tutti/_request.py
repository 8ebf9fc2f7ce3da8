import copy
import math
import threading
import time
from collections.abc import Callable
from ctypes import c_void_p

from ._errors import Error, Timeout
from ._library import IN_PROGRESS, SLICE_MS, error_of, lib


class Request:
    """Work that has been started. Leave its buffers alone until it is done."""

    # A request that is dropped must still keep its buffers alive.
    _unfinished: set["Request"] = set()
    _sweep_at = 16

    def __init__(self, handle: c_void_p, buffers: object, explain: Callable[[Error], None] | None = None) -> None:
        self._handle: c_void_p | None = handle or None
        self._buffers, self._explain = buffers, explain
        self._error: Error | None = None
        self._result = [IN_PROGRESS]
        self._lock = threading.Lock()
        unfinished = Request._unfinished
        if len(unfinished) >= Request._sweep_at:
            Request._sweep_at = 16 + 2 * sum(not each.done() for each in unfinished.copy())
        if handle:
            unfinished.add(self)

    def _poll(self, milliseconds: int) -> bool:
        if not self._lock.acquire(timeout=milliseconds / 1000):
            return self._handle is None
        try:
            if self._handle is not None:
                if self._result == [IN_PROGRESS]:  # in one step, so that no signal's handler can lose it
                    self._result[:] = map(lib.tuttiRequestWait, [self._handle], [milliseconds])
                if (result := self._result[0]) == IN_PROGRESS:
                    return False
                if result:
                    self._error = error_of(result)
                    if self._explain:
                        self._explain(self._error)
                self._handle = self._buffers = None
                Request._unfinished.discard(self)
            return True
        finally:
            self._lock.release()

    def done(self) -> bool:
        """Reports whether it has ended, in whatever way."""
        return self._handle is None or self._poll(0)

    def wait(self, timeout: float | None = None) -> None:
        """Raises the work's error, if it has one. After a Timeout of this call the work goes on. Ctrl-C cancels it."""
        if self._handle is None and not self._error:
            return
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            while not (done := self._poll(math.ceil(min(SLICE_MS, 1000 * max(deadline - time.monotonic(), 0))))):
                if time.monotonic() >= deadline:
                    break
        except BaseException:
            self._abandon()
            raise
        if not done:
            raise Timeout(f"the request has not ended within {timeout} s")
        if self._error:
            raise copy.copy(self._error)

    def _abandon(self) -> None:
        if not self.done():
            self.cancel()
        while not self._poll(SLICE_MS):
            pass

    def cancel(self) -> None:
        """Asks the work to end. That fails a communicator, but no other transfer."""
        if handle := self._handle:
            lib.tuttiRequestCancel(handle)  # an error would only say that it has ended
