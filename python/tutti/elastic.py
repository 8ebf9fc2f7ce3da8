"""A loop of steps on a group whose members die, join and leave. Go's package elastic runs the loop.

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
    """A change of the group's members. In the first change that a member sees, every member is listed as joined."""

    steps: int
    """The number of steps that have been committed."""
    members: list[str]
    joined: list[str]
    left: list[str]
    took: float
    """The seconds since this member paused its steps for the change."""


class Group:
    """One member's end of a group, for use by one thread. The constructor returns once this member has the state.

    save returns the state as bytes, and load restores it from them. While the group has fewer than min_size members,
    steps wait. While it has max_size members, newcomers wait as spares. A wait for the group raises Timeout after
    timeout seconds. After that or any other error, this member has left. If the job has ended, JobOver is raised.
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
        """The number of steps that the group has committed, which is also the index of the current step."""
        self._save, self._load, self._on_change, self._timeout = save, load, on_change, timeout
        self._handle = c_void_p()
        self._saved: Buffer | None = None
        min_size, max_size = number(min_size, "min_size"), number(max_size or 0, "max_size")
        with on_device(device):
            check(lib.tuttiElasticOpen(byref(self._handle), name.encode(), min_size, max_size))
        self._between_steps, self._process = False, os.getpid()
        self._earlier_error = sys.exc_info()[1]  # A whole job may run inside an except clause, and close ignores that.
        self._serve(lambda _: None, lambda: None)
        watch_exits()
        atexit.register(self._leave_at_exit)

    def step(self, compute: Callable[[Comm], T], apply: Callable[[], object]) -> T:
        """Commits one step on every survivor or on none, and returns the result of the last call of compute.

        compute runs again after each failure, with the current communicator, so it must not change the state.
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
        """Runs _do_tasks, and leaves the group after any exception."""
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
        """Runs the library's tasks until this member is between two steps."""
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
            except Exception as error:  # The library decides whether to try the step again.
                if task.kind == _CHANGED:
                    raise
                outcome = error
            self._finish(outcome)
            if task.kind != _SAVE:  # Saving the state for a spare must not hide an earlier failure.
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
        message = None if failure is None else repr(failure).encode()
        check(lib.tuttiElasticFinish(self._handle, message, c_void_p(address), c_size_t(size)))

    def close(self) -> None:
        """Leaves the group, which goes on without this member.

        The last member hands the state to a spare, if one waits. If no process carries on, the job is over.
        While an exception is being handled, as in a finally clause, close acts like suspend.
        """
        error = sys.exc_info()[1]
        self._leave_after(None if error is self._earlier_error else error)

    def suspend(self) -> None:
        """Leaves the group before the job is done, as on preemption. The job may be started again."""
        self._leave(lambda: lib.tuttiElasticSuspend(self._handle))

    def finish(self) -> None:
        """Leaves the group and declares the job over. Spares get JobOver in place of the state."""
        self._leave(lambda: lib.tuttiElasticLeave(self._handle, 1))

    def _leave(self, begin: Callable[[], int]) -> None:
        try:
            if self._handle and self._between_steps:
                check(begin())
                self._serve_until_left()
        finally:
            self._free()

    def _serve_until_left(self) -> None:
        with contextlib.suppress(Error):  # The library reports with an error that this member has left.
            self._do_tasks(lambda _: None, lambda: None)

    def _free(self) -> None:
        atexit.unregister(self._leave_at_exit)
        handle, self._handle = self._handle, c_void_p()
        if handle:
            lib.tuttiElasticSuspend(handle)  # Unless this member has left already, closing must not end the job.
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
