"""A loop of steps on a group whose members die, join and leave."""

from collections.abc import Callable
from typing import Any, TypeVar

from ._comm import Comm
from ._errors import JobOver
from ._member import Change, Hooks, Member, failure_of

__all__ = ["Change", "Group", "JobOver"]

T = TypeVar("T")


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
        hooks = Hooks(save, load, on_change)
        self._member = Member(hooks, min_size=min_size, max_size=max_size, name=name, device=device, wait_limit=timeout)

    @property
    def steps(self) -> int:
        """The number of steps that the group has committed, which is also the index of the current step."""
        return self._member.steps

    def step(self, compute: Callable[[Comm], T], apply: Callable[[], object]) -> T:
        """Commits one step on every survivor or on none, and returns the result of the last call of compute.

        compute runs again after each failure, with the current communicator, so it must not change the state.
        apply changes the state, and runs once.
        """
        results: list[T] = []

        def attempt() -> None:
            results[:] = [compute(comm)]

        try:
            comm = self._member.begin()
            while not self._member.vote(failure_of(attempt)):
                comm = self._member.begin()
        except BaseException:
            self._member.suspend()
            raise
        self._member.apply(apply)
        return results[0]

    def close(self) -> None:
        """Leaves the group, which goes on without this member.

        The last member hands the state to a spare, if one waits. If no process carries on, the job is over.
        While an exception is being handled, as in a finally clause, close acts like suspend.
        """
        self._member.leave_after(self._member.error_being_handled())

    def suspend(self) -> None:
        """Leaves the group before the job is done, as on preemption. The job may be started again."""
        self._member.suspend()

    def finish(self) -> None:
        """Leaves the group and declares the job over. Spares get JobOver in place of the state."""
        self._member.finish()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *raised: object) -> None:
        self._member.leave_after(raised[1] if isinstance(raised[1], BaseException) else None)
