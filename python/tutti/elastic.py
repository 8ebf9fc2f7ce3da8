"""A loop of steps on a group whose members die, join and leave. The logic is that of Go's package elastic."""

import atexit
import contextlib
import ctypes
import json
import math
import os
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, TypeVar

from ._buffer import Buffer, buffer_of
from ._comm import Comm
from ._errors import Error, JobOver, Timeout
from ._exits import cause_of_exit, is_success, watch_exits
from ._library import IN_PROGRESS, SLICE_MS, Task, check, error_of, lib, number, on_device

__all__ = ["Change", "Group", "JobOver"]

T = TypeVar("T")

_BETWEEN_STEPS, _COMPUTE, _APPLY, _SAVE, _LOAD, _CHANGED = range(1, 7)


@dataclass(frozen=True)
class Change:
    """How the members have changed. In the first that a member sees, all have joined."""

    steps: int
    """How many have been committed."""
    members: list[str]
    joined: list[str]
    left: list[str]
    took: float
    """Seconds since this member stopped for it."""


class Group:
    """One member's end of a group, for one thread. It is made once this member has the state.

    save returns the state as bytes, and load takes them. Below min_size steps wait, and at max_size newcomers do.
    After timeout seconds of waiting for the group, as after any other error, this member has left.
    It raises JobOver if the job has ended.
    """

    def __init__(
        self,
        save: Callable[[], Any],
        load: Callable[[bytes], object],
        *,
        min_size: int = 1,
        max_size: int | None = None,
        name: str = "",
        on_change: Callable[[Change], object] | None = None,
        device: int | None = None,
        timeout: float | None = None,
    ) -> None:
        self.steps: int = 0
        """How many the group has committed, which is the number of the one being computed."""
        self._save, self._load, self._on_change, self._timeout = save, load, on_change, timeout
        self._handle = c_void_p()
        self._saved: Buffer | None = None
        min_size, max_size = number(min_size, "min_size"), number(max_size or 0, "max_size")
        with on_device(device):
            check(lib.tuttiElasticOpen(byref(self._handle), name.encode(), min_size, max_size))
        self._between_steps, self._process = False, os.getpid()
        self._earlier_error = sys.exc_info()[1]  # a whole job may run inside an except clause
        self._serve(lambda _: None, lambda: None)
        watch_exits()
        atexit.register(self._leave_at_exit)

    def step(self, compute: Callable[[Comm], T], apply: Callable[[], object]) -> T:
        """Commits one step on every survivor or on none, and returns what the last compute did.

        compute runs as often as it takes, each time with the present communicator, and must leave the state alone.
        apply changes the state, and runs once.
        """
        if not self._handle:
            raise Error("this member has left its group")
        results: list[T] = []

        def keep(comm: Comm) -> None:
            results[:] = [compute(comm)]

        check(lib.tuttiElasticFinish(self._handle, None, None, c_size_t()))
        self._serve(keep, apply)
        return results[0]

    def _serve(self, compute: Callable[[Comm], object], apply: Callable[[], object]) -> None:
        """Is _do_tasks, but leaves the group after any exception."""
        try:
            self._do_tasks(compute, apply)
        except BaseException:
            try:
                if self._handle:
                    check(lib.tuttiElasticSuspend(self._handle))
                    self._serve_until_left()
            finally:
                self._free()
            raise

    def _do_tasks(self, compute: Callable[[Comm], object], apply: Callable[[], object]) -> None:
        """Does the library's tasks until it is between two steps."""
        task = Task()
        failure: Exception | None = None
        self._between_steps = False
        while True:
            if result := self._next(task):
                left = error_of(result)
                raise left if failure is None or left.reason in ("job_over", "superseded") else failure
            self.steps, self._saved = task.steps, None
            if task.kind == _BETWEEN_STEPS:
                self._between_steps = True
                return
            outcome: Exception | None = None
            try:
                self._do(task, compute, apply)
            except Exception as error:  # the library knows whether another try could succeed
                if task.kind == _CHANGED:
                    raise
                outcome = error
            self._finish(outcome)
            if task.kind != _SAVE:  # a member that has failed may still save the state for a spare
                failure = outcome

    def _next(self, task: Task) -> int:
        deadline = time.monotonic() + (self._timeout or math.inf)
        while (result := lib.tuttiElasticNext(self._handle, byref(task), SLICE_MS)) == IN_PROGRESS:
            if time.monotonic() > deadline:
                raise Timeout(f"the group has not had the members that it needs for {self._timeout} s")
        return int(result)

    def _do(self, task: Task, compute: Callable[[Comm], object], apply: Callable[[], object]) -> None:
        data = bytes((ctypes.c_char * task.size).from_address(task.data)) if task.size else b""
        if task.kind == _COMPUTE:
            compute(Comm(c_void_p(task.comm)))
        elif task.kind == _APPLY:
            apply()
        elif task.kind == _SAVE:
            self._saved = buffer_of(memoryview(self._save()))
        elif task.kind == _LOAD:
            self._load(data)
        elif self._on_change:
            self._on_change(Change(**json.loads(data)))

    def _finish(self, failure: Exception | None) -> None:
        address, size = (self._saved.address, self._saved.length * self._saved.itemsize) if self._saved else (0, 0)
        words = None if failure is None else repr(failure).encode()
        check(lib.tuttiElasticFinish(self._handle, words, c_void_p(address), c_size_t(size)))

    def close(self) -> None:
        """Leaves the group, which goes on without this member.

        The last member hands the state to a spare, if one waits. If no one goes on, the job is over.
        While an exception is being handled, as in a finally clause, it is suspend.
        """
        error = sys.exc_info()[1]
        self._leave_after(None if error is self._earlier_error else error)

    def suspend(self) -> None:
        """Is close for a member that stops before the job is done, as on preemption. The job may be started again."""
        self._leave(lambda: lib.tuttiElasticSuspend(self._handle))

    def finish(self) -> None:
        """Is close for a member that knows the job to be over. Spares get JobOver in place of the state."""
        self._leave(lambda: lib.tuttiElasticLeave(self._handle, 1))

    def _leave(self, begin: Callable[[], int]) -> None:
        try:
            if self._handle and self._between_steps:
                check(begin())
                self._serve_until_left()
        finally:
            self._free()

    def _serve_until_left(self) -> None:
        with contextlib.suppress(Error):  # which says that this member has left
            self._do_tasks(lambda _: None, lambda: None)

    def _free(self) -> None:
        atexit.unregister(self._leave_at_exit)
        handle, self._handle = self._handle, c_void_p()
        if handle:
            lib.tuttiElasticSuspend(handle)  # only a member that has left by itself can have ended the job
            check(lib.tuttiElasticClose(handle))

    def _leave_after(self, error: BaseException | None) -> None:
        if is_success(error):
            self._leave(lambda: lib.tuttiElasticLeave(self._handle, 0))
        else:
            self.suspend()

    def _leave_at_exit(self) -> None:
        if os.getpid() == self._process:
            self._leave_after(cause_of_exit())

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *raised: object) -> None:
        self._leave_after(raised[1] if isinstance(raised[1], BaseException) else None)
