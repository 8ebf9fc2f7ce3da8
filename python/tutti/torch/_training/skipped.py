"""Finds a script that leaves out an optimizer's step to accumulate gradients, which the next step would drop."""

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from ..._errors import InvalidArgument
from .state import State, parameters_of


class SkippedUpdates:
    """A GradScaler leaves out the step for gradients that are not finite, and a script may drop them with zero_grad."""

    def __init__(self, state: State) -> None:
        self.flags = False, False
        """Whether the last step has left gradients unused on this worker, and whether any were not finite."""
        self._state, self._has_dropped = state, False
        self._stepped: list[Optimizer] = []
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in state.optimizers]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._stepped = []
        yield
        unused = self._unused_gradients()
        self.flags = any(each.any() for each in unused), not all(each.isfinite().all() for each in unused)

    @property
    def has_stepped(self) -> bool:
        """Whether the last apply has stepped any optimizer."""
        return bool(self._stepped)

    def _unused_gradients(self) -> list[Tensor]:
        if not (idle := [each for each in self._state.optimizers if each not in self._stepped]):
            return []
        used = {id(each) for optimizer in self._stepped for each in parameters_of(optimizer)}
        gradients = [each.grad for optimizer in idle for each in parameters_of(optimizer) if id(each) not in used]
        return [self._state.model.local_part(each)[0] for each in gradients if each is not None]

    def merge(self, any_are_left: int, any_are_not_finite: int) -> None:
        self._has_dropped |= bool(any_are_left and not any_are_not_finite)
        self.flags = False, False

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.append(optimizer)
        self.check()

    def check(self) -> None:
        if self._has_dropped:
            raise InvalidArgument(
                "an earlier step's apply did not step an optimizer, and its gradients are gone: each step begins with "
                "none. To accumulate gradients, use a larger batch and micro_batch_size. To skip a step, "
                "call that optimizer's zero_grad."
            )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
