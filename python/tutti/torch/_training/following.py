"""A worker that has got the state while the others are elsewhere in the script.

A script cannot jump, so the worker runs it from where it is. Its calls of the Trainer return recorded results at once,
until it comes to the call that the others are in. Each such call also puts back the small state that the others had
then, so that the script decides as it did on the other workers. The code between the calls has still changed a
state that had been through it already, so the worker takes the state again when it arrives.
"""

import dataclasses

from .calls import Call, Step
from .models import reshard_all
from .state import Image, State


class Following:
    def __init__(self, state: State, copy: Image | None) -> None:
        """The copy, if there is one, is of the present state."""
        self._state, progress = state, state.progress
        self.awaited = dataclasses.replace(progress)
        self._image = copy or state.capture().copied_to_host()
        self._last_step: Step | None = None  # that has been passed over
        progress.evaluations = 0
        if progress.call != "step" and progress.has_stepped:  # Only a pass through the loop's body leads to that call.
            state.small.rewind(progress.before_last_step)
            progress.steps -= 1

    def passes_over(self, call: Call) -> bool:
        """If it reports False, the worker has arrived. If that is at another call, the workers' comparison says so."""
        awaited, progress = self.awaited, self._state.progress
        is_behind = progress.steps < awaited.steps
        # The script has chosen a call's functions for the step that it saw, and the job may have moved since.
        if isinstance(call, Step) and (is_behind or call.number != awaited.steps):
            progress.steps, progress.evaluations, self._last_step = awaited.steps, 0, call
            return True
        is_awaited = awaited.call == "evaluate" and not is_behind and progress.evaluations == awaited.evaluations
        if call.kind == "evaluate" and not is_awaited:
            progress.evaluations += 1
            return True
        if call.kind == "start":
            return True
        if isinstance(call, Step):
            self._check_place(call)
        reshard_all()
        self._state.restore(self._image)
        self._state.progress = awaited
        return False

    def _check_place(self, step: Step) -> None:
        """When a job resumes, all its workers would be out of step alike, and no comparison would show it."""
        if self.awaited.call == "step":
            step.check_stands_for(self.awaited.function)
        elif self._last_step and (last := self.awaited.journal.get((self.awaited.steps, 0))):
            self._last_step.check_stands_for(last[0])
