"""Requests, which stand for operations and transfers that run in the background."""

import copy
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable
from ctypes import c_int, c_size_t, c_void_p
from typing import Literal

from ._errors import Error, Timeout
from ._library import IN_PROGRESS, SLICE_MS, check, error_of, lib


class Request:
    """Work that has been started. Do not touch its buffers until it is done."""

    # This set keeps the buffers of a request alive even if the program drops it. Once the set has _sweep_at entries,
    # the next new request polls them all, which removes those that have ended.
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
        """Waits for at most that long, and reports whether the work has ended. The lock admits one waiting thread."""
        if not self._lock.acquire(timeout=milliseconds / 1000):
            return self._handle is None
        try:
            if self._handle is not None:
                if self._result == [IN_PROGRESS]:
                    # One bytecode makes the call and stores its result, so a signal handler cannot lose the result.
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

    @classmethod
    def _failed(cls, error: Error) -> "Request":
        request = cls(c_void_p(), None)
        request._error = error
        return request

    def done(self) -> bool:
        """Reports whether the work has ended, with or without an error."""
        return self._handle is None or self._poll(0)

    @property
    def status(self) -> Literal["running", "succeeded", "failed"]:
        """How the work stands. It does not wait."""
        if not self.done():
            return "running"
        return "failed" if self._error else "succeeded"

    @property
    def error(self) -> Error | None:
        """The error with which the work has ended, or None if it has succeeded or is still running."""
        return copy.copy(self._error) if self.done() else None

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the work and raises its error, if any. If timeout passes, the work continues. Ctrl-C cancels it."""
        if self._handle is None and not self._error:
            return
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            while not (done := self._poll(math.ceil(min(SLICE_MS, 1000 * max(deadline - time.monotonic(), 0))))):
                if time.monotonic() >= deadline:
                    break
        except BaseException:
            self._cancel_and_wait()
            raise
        if not done:
            raise Timeout(f"the request has not ended within {timeout} s")
        if self._error:
            raise copy.copy(self._error)

    def _cancel_and_wait(self) -> None:
        if not self.done():
            self.cancel()
        while not self._poll(SLICE_MS):
            pass

    def cancel(self) -> None:
        """Asks the work to end. That fails the communicator of an operation, but a transfer fails alone."""
        if handle := self._handle:
            lib.tuttiRequestCancel(handle)  # It fails only if the work has ended already.


def have_ended(requests: list[Request]) -> Iterable[int]:
    """Asks the library about all requests in one call. It collects no result."""
    handles, ended = (c_void_p * len(requests))(*(each._handle for each in requests)), (c_int * len(requests))()
    check(lib.tuttiRequestTestAll(handles, c_size_t(len(requests)), ended))
    return ended


def poll(requests: Iterable[Request]) -> list[Request]:
    """Returns those of some requests that have ended, with or without an error. It does not wait."""
    requests = list(requests)
    return [each for each in itertools.compress(requests, have_ended(requests)) if each.done()]
