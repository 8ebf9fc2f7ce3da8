"""The collectives that a script calls before it makes its Trainer, as DDP's constructor does.

A replacement runs the same script when no other rank is calling them. So each founder records their results, and the
process that replaces it gets those results again.
"""

import functools
import inspect
import math
import os
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._backend import finds_group
from ..._errors import Unrecoverable
from .. import _adapter

JOB_BYTES = 64 << 20
"""The most that all ranks record together. Every rank keeps all of it."""
FLOAT_BYTES = 16 << 10
"""A larger result in floats is taken for weights, which a replacement gets with the state."""
CALLS = 4096
"""A program that calls more than this is training without a Trainer."""


class RecordedCall(NamedTuple):
    description: str
    results: list[bytes] | None


_calls: list[RecordedCall] = []
_is_replaying = False
_replayed = 0  # how many of the calls a replacement has repeated
_bytes = 0  # how much a founder has recorded


def begin(recorded: list[RecordedCall] | None) -> None:
    """A replacement gives its predecessor's calls. A founder records only if the job could get a replacement."""
    global _calls, _is_replaying, _replayed, _bytes
    adapter = _adapter.load()
    _calls, _is_replaying, _replayed, _bytes = recorded or [], recorded is not None, 0, 0
    if recorded is not None:
        adapter.treat_set_up_as(adapter.SetUp.replayed)
        _make_the_root_a_receiver()
    else:
        is_elastic = finds_group() or os.environ.get("TUTTI_DOOR")
        adapter.treat_set_up_as(adapter.SetUp.recorded if is_elastic else adapter.SetUp.ignored)


def end() -> list[RecordedCall]:
    global _is_replaying
    _is_replaying = False
    adapter = _adapter.load()
    adapter.treat_set_up_as(adapter.SetUp.ignored)
    return _calls


@functools.cache
def _make_the_root_a_receiver() -> None:
    """The root of broadcast_object_list keeps its own objects, but its replacement must get the original ones."""
    original = dist.broadcast_object_list

    @functools.wraps(original)
    def broadcast_object_list(*arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **options).arguments
        group = bound.get("group")
        if _is_replaying and dist.get_rank(group) >= 0:
            bound |= {"src": None, "group_src": (dist.get_rank(group) + 1) % dist.get_world_size(group)}
        return original(**bound)

    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("broadcast_object_list") is original:
            vars(module)["broadcast_object_list"] = broadcast_object_list


@torch.no_grad()
def on_call(title: str, outputs: list[Tensor], work: Any) -> None:
    """The adapter calls this for each call of any process group."""
    if not outputs:
        return
    description = f"{title.removeprefix('tutti:')} of {[(each.dtype, tuple(each.shape)) for each in outputs[:4]]}"
    if not _is_replaying:
        _record(description, outputs, work, is_message="recv" in title)
    else:
        _replay(description, outputs)


def _record(description: str, outputs: list[Tensor], work: Any, is_message: bool) -> None:
    """A message is not recorded, because waiting for it here could deadlock."""
    global _bytes
    size = sum(each.numel() * each.element_size() for each in outputs)
    is_wanted = size <= FLOAT_BYTES or not outputs[0].is_floating_point()
    has_room = _bytes + size <= JOB_BYTES // (dist.get_world_size() if dist.is_initialized() else 1)
    is_readable = outputs[0].layout == torch.strided and not (
        outputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
    )
    results = None
    if is_wanted and has_room and is_readable and not is_message:
        if work:
            work.wait()
        results = [
            bytes(_bytes_of(each.cpu().clone(memory_format=torch.contiguous_format)).tolist()) for each in outputs
        ]
        _bytes += size
    _calls.append(RecordedCall(description, results))
    if len(_calls) == CALLS:
        end()


def _replay(description: str, outputs: list[Tensor]) -> None:
    global _replayed
    results = None
    if _replayed < len(_calls):
        expected, results = _calls[_replayed]
        _replayed += 1
        if description != expected:
            raise Unrecoverable(
                f"this replacement calls {description} where the rank that it replaces called {expected}"
            )
    if results is None and not outputs[0].is_floating_point():
        raise Unrecoverable(
            f"a replacement cannot repeat the {description}, which the other ranks have finished. "
            "Move it into a function that you give to Trainer.evaluate, or let each rank work the result out alone."
        )
    for index, output in enumerate(outputs):
        if results is None:
            output.fill_(math.nan)
        elif output.numel():
            output.copy_(torch.frombuffer(bytearray(results[index]), dtype=output.dtype).view(output.shape))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
