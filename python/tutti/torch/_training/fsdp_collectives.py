"""What a Trainer puts in place of FSDP2's collectives. FSDP2 names all the arguments of a call."""

import functools
import importlib
import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._quantization import quantized
from .._residuals import Part, Residuals

_parameters: ContextVar[Sequence[Any]] = ContextVar("parameters")
"""Those whose gradients FSDP2 is reducing on this thread, in the order in which it has packed them."""


def _fsdp(module: str) -> Any:
    """FSDP2 takes a second to import, so that is left to the programs that use it."""
    return importlib.import_module(f"torch.distributed.fsdp._fully_shard.{module}")


def collectives_of(group: Any) -> dict[str, Any]:
    """Returns those of a parameter group, by the names of its attributes."""
    names = "_all_gather_comm", "_reduce_scatter_comm", "_all_reduce_comm"
    return {name: getattr(group, name) for name in names if hasattr(group, name)}


def restore(group: Any, before: dict[str, Any], installed: dict[str, Any]) -> None:
    """Puts back a group's collectives, except any that the script has set since."""
    for name, collective in installed.items():
        if getattr(group, name) is collective:
            setattr(group, name, before[name])


def is_default(collective: object) -> bool:
    """Reports whether it is a plain call of torch.distributed on ordinary memory."""
    return _is_fsdps(collective, "DefaultAllocMixin")


def is_custom(collective: object) -> bool:
    """Reports whether it is anything but a plain call of torch.distributed."""
    return not is_default(collective) and not _is_fsdps(collective, "ProcessGroupAllocMixin")


def _is_fsdps(collective: object, base: str) -> bool:
    """A script's subclass does not count."""
    module = _fsdp("_fsdp_collectives")
    return type(collective).__module__ == module.__name__ and isinstance(collective, getattr(module, base))


@functools.cache
def note_parameters() -> None:
    """FSDP2 packs only the parameters that have a gradient, and does not tell a collective which those are.

    This lasts as long as the process, since Trainers may overlap. It changes nothing that FSDP2 does.
    """
    module = _fsdp("_fsdp_param_group")
    original = module.foreach_reduce

    def foreach_reduce(parameters: Sequence[Any], *arguments: Any, **options: Any) -> Any:
        token = _parameters.set(parameters)
        try:
            return original(parameters, *arguments, **options)
        finally:
            _parameters.reset(token)

    module.foreach_reduce = foreach_reduce


class Quantized:
    """The reduce-scatter or all-reduce of one parameter group, with another op."""

    def __init__(self, exact: Any, bits: int, residuals: Residuals | None) -> None:
        self._exact, self._bits, self._residuals = exact, bits, residuals
        self.allocate = exact.allocate

    def __call__(self, *, op: Any, **arguments: Any) -> Any:
        residual, ranks = None, arguments["group"].size()
        if self._residuals and "input_tensor" in arguments:  # A reduce-scatter has a row of shards for each rank.
            residual = self._residuals.of(self._parts(), arguments["input_tensor"], ranks, rows=ranks)
        elif self._residuals:
            residual = self._residuals.of(self._parts(), arguments["tensor"], ranks)
        return self._exact(op=quantized(op, self._bits, residual=residual), **arguments)

    def _parts(self) -> list[Part]:
        return [((id(self), id(each)), each.padded_sharded_param_size.numel()) for each in _parameters.get()]


class WithOrdinaryOutput:
    """A reduce-scatter of which only the input is shareable, which is all that zero-copy needs.

    The gradients are views of the output, and a forked child must not share those.
    """

    def __init__(self, shareable: Any, shards: int) -> None:
        self._shareable, self._shards = shareable, shards
        self._output_length: int | None = None  # FSDP2 allocates each output straight after its input.

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if math.prod(size) == self._output_length:
            self._output_length = None
            return torch.empty(size, dtype=dtype, device=device)
        self._output_length = math.prod(size) // self._shards
        source: Tensor = self._shareable.allocate(size, dtype=dtype, device=device)
        return source

    def __call__(self, **arguments: Any) -> Any:
        return self._shareable(**arguments)
