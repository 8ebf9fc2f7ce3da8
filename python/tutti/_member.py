"""One member of an elastic group, as a series of calls. Go's package elastic runs the group's loop.

The library hands this module tasks, such as compute, apply and save, which run on the program's own thread.
"""

import atexit
import contextlib
import ctypes
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from ._buffer import Buffer, buffer_of
from ._comm import Comm
from ._errors import Error, Timeout
from ._exits import cause_of_exit, is_success, watch_exits
from ._library import IN_PROGRESS, SLICE_MS, Task, check, error_of, lib, number, on_device

_BETWEEN_STEPS, _COMPUTE, _APPLY, _SAVE, _LOAD, _CHANGED, _SEND_STATE, _RECEIVE_STATE = range(1, 9)


@dataclass(frozen=True)
class Change:
    """A change of the group's members. In the first change that a member sees, every member is listed as joined."""

    steps: int
    """The number of steps that have been committed."""
    members: list[str]
    joined: list[str]
    left: list[str]
    took: float
    """The seconds since this member paused its steps for the change."""


@dataclass
class Hooks:
    """What a member calls when the group's members change."""

    save: Callable[[], Any]
    load: Callable[[bytes], object]
    on_change: Callable[[Change], object] | None = None
    send: Callable[[Comm, list[int]], object] | None = None
    """If it is given, it follows save, and sends the bulk of the state to some ranks."""
    receive: Callable[[Comm, int], object] | None = None
    """It follows load, and receives what send has sent."""


class Member:
    """A step is one or more attempts, each from begin to vote, and then a call of apply.

    A member is for one thread. Once any of its methods has raised, it has left the group.
    """

    def __init__(
        self,
        hooks: Hooks,
        *,
        min_size: int = 1,
        max_size: int | None = None,
        name: str = "",
        device: int | None = None,
        wait_limit: float | None = None,
    ) -> None:
        self.hooks, self.wait_limit = hooks, wait_limit
        self.while_waiting: Callable[[float], object] = id
        """It is called again and again during a wait for the group, with the seconds so far, and may raise."""
        self.steps = self.rank = self.size = 0
        self._handle, self._process = c_void_p(), os.getpid()
        self._pending = 0  # the kind of task that this member has taken, and is to finish next
        self._comm: Comm | None = None
        self._saved: Buffer | None = None
        self._earlier_error = sys.exc_info()[1]  # A whole job may run inside an except clause, and close ignores that.
        sizes = number(min_size, "min_size"), number(max_size or 0, "max_size")
        open_group = lib.tuttiElasticOpenStreaming if hooks.send else lib.tuttiElasticOpen
        with on_device(device):
            check(open_group(byref(self._handle), name.encode(), *sizes))
        with self._leaving_on_error():
            self._advance()
        watch_exits()
        atexit.register(self._leave_at_exit)

    @property
    def has_left(self) -> bool:
        return not self._handle

    def evict_when_late(self, seconds: float | None) -> None:
        """Has this member evicted once the group has waited that long for it."""
        check(lib.tuttiElasticSetTimeout(self._handle, c_int64(math.ceil(min(seconds or 0, 1e9) * 1000))))

    def begin(self) -> Comm:
        """Returns the communicator of the next attempt. It stays the same until the group changes or is repaired."""
        if self.has_left:
            raise Error("this member has left its group")
        with self._leaving_on_error():
            if self._pending == _BETWEEN_STEPS:
                self._finish(None)
                self._advance()
        assert self._comm
        return self._comm

    def vote(self, failure: Exception | None = None) -> bool:
        """Ends an attempt, and reports whether the members have agreed that it succeeded on all of them.

        It raises this member's failure, unless the communicator has failed too, in a way that a repair cures.
        """
        with self._leaving_on_error():
            self._finish(failure)
            self._advance(failure)
        return self._pending == _APPLY

    def apply(self, change: Callable[[], object] = object) -> None:
        with self._leaving_on_error():
            failure = failure_of(change)
            self._finish(failure)
            self._advance(failure)

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.suspend()
            raise

    def _advance(self, failure: Exception | None = None) -> None:
        """Does the library's tasks until one is for the caller. If this member has to leave, failure is the cause."""
        task = Task()
        while True:
            if result := self._next(task):
                left = error_of(result)
                raise left if failure is None or left.reason in ("job_over", "superseded") else failure
            self.steps, self._saved = task.steps, None
            if task.comm and (self._comm is None or self._comm._handle.value != task.comm):
                self._comm = Comm(c_void_p(task.comm))
            if task.kind in (_BETWEEN_STEPS, _COMPUTE, _APPLY):
                self._pending = task.kind
                return
            outcome = failure_of(lambda: self._do(task))
            if outcome and task.kind == _CHANGED:
                raise outcome
            self._finish(outcome)
            if task.kind not in (_SAVE, _SEND_STATE):  # Handing the state to a spare must not hide an earlier failure.
                failure = outcome

    def _next(self, task: Task) -> int:
        began = time.monotonic()
        while (result := lib.tuttiElasticNext(self._handle, byref(task), SLICE_MS)) == IN_PROGRESS:
            waited = time.monotonic() - began
            if self.wait_limit and waited > self.wait_limit:
                raise Timeout(f"the group has not had the members that it needs for {self.wait_limit} s")
            self.while_waiting(waited)
        return int(result)

    def _do(self, task: Task) -> None:
        data = bytes((ctypes.c_char * task.size).from_address(task.data)) if task.size else b""
        hooks = self.hooks
        if task.kind == _SAVE:
            self._saved = buffer_of(memoryview(hooks.save()))
        elif task.kind == _LOAD:
            hooks.load(data)
        elif task.kind == _CHANGED:
            fields = json.loads(data)
            self.rank, self.size = fields.pop("rank"), len(fields["members"])
            if hooks.on_change:
                hooks.on_change(Change(**fields))
        else:
            assert self._comm and hooks.send and hooks.receive
            ranks = memoryview(data).cast("i").tolist()
            if task.kind == _SEND_STATE:
                hooks.send(self._comm, ranks)
            else:
                hooks.receive(self._comm, ranks[0])

    def _finish(self, failure: Exception | None) -> None:
        address, size = (self._saved.address, self._saved.length * self._saved.itemsize) if self._saved else (0, 0)
        message = None if failure is None else repr(failure).encode()
        self._pending = 0
        check(lib.tuttiElasticFinish(self._handle, message, c_void_p(address), c_size_t(size)))

    def error_being_handled(self) -> BaseException | None:
        error = sys.exc_info()[1]
        return None if error is self._earlier_error else error

    def leave_after(self, error: BaseException | None) -> None:
        """Leaves as a program does that ends with that exception, or with none."""
        self._leave(job_is_over=False if is_success(error) else None)

    def finish(self) -> None:
        self._leave(job_is_over=True)

    def suspend(self) -> None:
        self._leave(job_is_over=None)

    def _leave(self, job_is_over: bool | None) -> None:
        """With None, or in the middle of a step, it suspends."""
        if self.has_left:
            return
        self.while_waiting = id
        try:
            if job_is_over is None or self._pending != _BETWEEN_STEPS:
                check(lib.tuttiElasticSuspend(self._handle))
            else:
                check(lib.tuttiElasticLeave(self._handle, int(job_is_over)))
            with contextlib.suppress(Error):  # The library reports with an error that this member has left.
                self._advance()
        finally:
            atexit.unregister(self._leave_at_exit)
            handle, self._handle = self._handle, c_void_p()
            lib.tuttiElasticSuspend(handle)  # Unless this member has left already, closing must not end the job.
            check(lib.tuttiElasticClose(handle))

    def _leave_at_exit(self) -> None:
        if os.getpid() == self._process:
            self.leave_after(cause_of_exit())


def failure_of(work: Callable[[], object]) -> Exception | None:
    """The library decides whether a failure is worth another try."""
    try:
        work()
    except Exception as error:
        return error
    return None
