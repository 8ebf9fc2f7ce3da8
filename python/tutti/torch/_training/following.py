"""A worker that has got the state while the others are elsewhere in the script.

A script cannot jump, so the worker runs it from where it is. Its calls of the Trainer return recorded results at once,
until it comes to the call that the others are in. Each such call also gives the objects in also the numbers that they
had then, so that the script decides as it did on the other workers. The code between the calls has still changed a
state that had been through it already, so the worker takes the state again when it arrives.
"""

import dataclasses

from torch.optim.lr_scheduler import LRScheduler

from .calls import Call, Step
from .models import reshard_all
from .state import Image, State


class Following:
    def __init__(self, state: State, copy: Image | None) -> None:
        """The copy, if there is one, is of the present state."""
        self._state, progress = state, state.progress
        self.awaited = dataclasses.replace(progress)
        self._image = copy or state.capture().copied_to_host()
        progress.evaluations = 0
        if progress.call == "step":  # OneCycleLR refuses to go beyond its last step.
            state.rewind_to_last_step(only=LRScheduler)
        else:  # Only a pass through the loop's body leads to that call.
            state.rewind_to_last_step()
            progress.steps -= progress.has_stepped

    def passes_over(self, call: Call) -> bool:
        """If it reports False, the worker has arrived. If that is at another call, the workers' comparison says so."""
        awaited, progress = self.awaited, self._state.progress
        is_behind = progress.steps < awaited.steps
        # The script has chosen a call's functions for the step that it saw, and the job may have moved since.
        if isinstance(call, Step) and (is_behind or call.number != awaited.steps):
            if call.number == awaited.steps - 1 and (last := awaited.journal.get((awaited.steps, 0))):
                call.check_stands_for(last[0])
            progress.steps, progress.evaluations = awaited.steps, 0
            return True
        is_awaited = awaited.call == "evaluate" and not is_behind and progress.evaluations == awaited.evaluations
        if call.kind == "evaluate" and not is_awaited:
            progress.evaluations += 1
            return True
        if call.kind == "start":
            return True
        if isinstance(call, Step) and awaited.call == "step":
            call.check_stands_for(awaited.function)
        reshard_all()
        self._state.restore(self._image)
        self._state.progress = awaited
        return False
