"""A worker that has got the state while the others are elsewhere in the script.

A script cannot jump, so the worker runs it from where it is. Its calls of the Trainer return recorded results at once,
until it comes to the call that the others are in. The code between those calls has then changed a state that had been
through it already, so the worker takes the state again.
"""

import dataclasses

from .calls import Call
from .models import reshard_all
from .state import Image, State


class Following:
    def __init__(self, state: State, copy: Image | None) -> None:
        """The copy, if there is one, is of the present state."""
        self._state, progress = state, state.progress
        self.awaited = dataclasses.replace(progress)
        self._image = copy or state.capture().copied_to_host(with_bulk=False)
        progress.evaluations = 0
        if progress.call != "step":  # Only a pass through the loop's body leads to that call.
            progress.steps -= progress.has_stepped
        state.rewind_schedulers()

    def passes_over(self, call: Call) -> bool:
        """If it reports False, the worker has arrived. If that is at another call, the workers' comparison says so."""
        awaited, progress = self.awaited, self._state.progress
        is_behind = progress.steps < awaited.steps
        if call.kind == "step" and is_behind:
            progress.steps, progress.evaluations = progress.steps + 1, 0
            return True
        is_awaited = awaited.call == "evaluate" and not is_behind and progress.evaluations == awaited.evaluations
        if call.kind == "evaluate" and not is_awaited:
            progress.evaluations += 1
            return True
        if call.kind == "start":
            return True
        reshard_all()
        self._state.restore(self._image)
        self._state.progress = awaited
        return False
