"""The part of the state by which a script may branch. It is small enough to be recorded in every call."""

import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .trees import leaves

LIMIT = 64 << 10

Recorded = dict[tuple[int, Any], bytes]
"""It has a pickle for the index of an object and a key of its state_dict, or the number of a parameter group."""


class SmallState:
    """The learning rates, and the small values in the state_dicts of schedulers, early stoppers and such."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = objects
        self._large: set[tuple[int, Any]] = set()  # A value that has been large once is not looked at again.

    def record(self) -> Recorded:
        recorded = {}
        for index, each in enumerate(self._objects):
            for key, value in _values_of(each).items():
                if (index, key) not in self._large and (data := _pickle_if_small(value)):
                    recorded[index, key] = data
                else:
                    self._large.add((index, key))
        return recorded

    def rewind(self, recorded: Recorded) -> None:
        """Puts recorded values back, and leaves the others as they are."""
        for index, each in enumerate(self._objects):
            values = {key: pickle.loads(data) for (owner, key), data in recorded.items() if owner == index}
            if isinstance(each, Optimizer):
                for number, rate in values.items():
                    each.param_groups[number]["lr"] = rate
            elif values:
                each.load_state_dict(each.state_dict() | values)


def _values_of(stateful: Any) -> dict[Any, Any]:
    if isinstance(stateful, Optimizer):
        rates = enumerate(group.get("lr") for group in stateful.param_groups)
        return {number: rate for number, rate in rates if isinstance(rate, float)}
    saved = None if isinstance(stateful, nn.Module) else stateful.state_dict()
    return saved if isinstance(saved, dict) else {}


def _pickle_if_small(value: Any) -> bytes | None:
    """Reading a tensor on a GPU would make the host wait."""
    if any(isinstance(leaf, Tensor) and (leaf.dim() or not leaf.is_cpu) for _, leaf in leaves(value)):
        return None
    data = pickle.dumps(value)
    return data if len(data) <= LIMIT else None
