"""The collectives that a script calls before it makes its Trainer, as DDP's constructor does.

A replacement runs the same script when no other rank is calling them. So each founder records their results, and the
process that replaces it gets those results again.
"""

import contextlib
import ctypes
import functools
import inspect
import math
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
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
SMALL_BYTES = 16 << 10
"""Larger results in floats are mostly weights, which a replacement gets with the state. They may fill half of that."""
CALLS = 4096
"""A program that calls more than this is training without a Trainer."""


class RecordedCall(NamedTuple):
    description: str
    results: list[bytes] | None


_calls: list[RecordedCall] = []
_is_alone = _is_rehearsing = False
_answered = 0  # how many of the calls a replacement has repeated
_bytes = 0  # how much a founder has recorded
_unknown: list[tuple[str, Callable[[], object]]] = []  # results that a replacement has got as NaN, and if each matters


def begin(recorded: list[RecordedCall] | None) -> None:
    """A replacement gives its predecessor's calls. A founder records only if the job could get a replacement."""
    global _calls, _is_alone, _answered, _bytes
    adapter = _adapter.load()
    _calls, _is_alone, _answered, _bytes = recorded or [], recorded is not None, 0, 0
    if recorded is not None:
        adapter.treat_set_up_as(adapter.SetUp.answered)
        _make_the_root_a_receiver()
    else:
        is_elastic = finds_group() or os.environ.get("TUTTI_DOOR")
        adapter.treat_set_up_as(adapter.SetUp.recorded if is_elastic else adapter.SetUp.ignored)


def end() -> list[RecordedCall]:
    global _is_alone
    _is_alone = False
    adapter = _adapter.load()
    adapter.treat_set_up_as(adapter.SetUp.ignored)
    return _calls


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """Answers every collective with zeros, for a function of whose result only the form is needed."""
    global _is_rehearsing
    _is_rehearsing = True
    try:
        yield
    finally:
        _is_rehearsing = False


@functools.cache
def _make_the_root_a_receiver() -> None:
    """The root of broadcast_object_list keeps its own objects, but its replacement must get the original ones."""
    original = dist.broadcast_object_list

    @functools.wraps(original)
    def broadcast_object_list(*arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(original).bind(*arguments, **options).arguments
        group = bound.get("group")
        if _is_alone and dist.get_rank(group) >= 0:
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
    if not _is_alone:
        _record(description, outputs, work, is_message="recv" in title)
    elif _is_rehearsing:
        torch._foreach_zero_(outputs)
    else:
        _answer(description, outputs)


def _record(description: str, outputs: list[Tensor], work: Any, is_message: bool) -> None:
    """A message is not recorded, because waiting for it here could deadlock."""
    global _bytes
    size = sum(each.numel() * each.element_size() for each in outputs)
    room = JOB_BYTES // (dist.get_world_size() if dist.is_initialized() else 1)
    has_room = _bytes + size <= (room // 2 if size > SMALL_BYTES and outputs[0].is_floating_point() else room)
    is_readable = outputs[0].layout == torch.strided and not (
        outputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
    )
    results = None
    if has_room and is_readable and not is_message:
        if work:
            work.wait()
        results = [_bytes_of(each) for each in outputs]
        _bytes += size
    _calls.append(RecordedCall(description, results))
    if len(_calls) == CALLS:
        end()


def _answer(description: str, outputs: list[Tensor]) -> None:
    global _answered
    results = None
    if _answered < len(_calls):
        expected, results = _calls[_answered]
        _answered += 1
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
            may_be_kept = bool(_calls) and not _is_pytorchs_call()  # No calls are recorded for the loop.
            _unknown.append((description, object if may_be_kept else weakref.ref(output.untyped_storage())))
        elif output.numel():
            output.copy_(torch.frombuffer(bytearray(results[index]), dtype=output.dtype).view(output.shape))


def _is_pytorchs_call() -> bool:
    """Reports whether the collective comes from a part of PyTorch, such as DDP's constructor, or from the script."""
    on_the_way = "tutti.", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.utils."
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((each for each in modules if not each.startswith(on_the_way)), "").startswith("torch.")


def check_loss(loss: float) -> None:
    """Keeps a replacement from committing a step that has used a result which was not recorded.

    The script may use a copy of a result of its set-up in any step. PyTorch's own copies are weights, which show in the
    first step, so its results matter only until they are freed.
    """
    global _unknown
    if math.isnan(loss) and _unknown:
        raise Unrecoverable(
            f"the loss is NaN in a replacement, whose script has got NaN from the {_unknown[-1][0]}, which was too "
            "large to record or came between two steps. Put such a tensor in the state, or let each rank load it alone."
        )
    _unknown = [(description, matters) for description, matters in _unknown if matters() is not None]


def _bytes_of(tensor: Tensor) -> bytes:
    on_host = tensor.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
