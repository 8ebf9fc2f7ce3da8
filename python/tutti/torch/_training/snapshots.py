"""A rank's state at the entry of its last two calls, in host memory that other processes can map."""

import contextlib
import itertools
import math
import pickle
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from .background import Background
from .recovery import Copy
from .slab import Slab
from .state import Entry, Image, State

ALIGNMENT = 64
SMALL = 64 << 10
BATCH = 32 << 20
"""A GPU copies to the host in one queue. With only this much in it, the step's own loss.item() waits about 1 ms."""
HEAD_START = 0.01
"""A large copy waits this many seconds, in which the step's thread has the GIL to itself and gets ahead of its GPU."""


class Label(NamedTuple):
    """Everything of a snapshot but its tensors."""

    copy: Copy
    token: int
    size: int
    skeleton: bytes
    packing: bytes
    """The pickle of a list that has an Entry, a shape and an offset for each tensor."""

    def as_own(self, is_own: bool = True) -> "Label":
        return self._replace(copy=self.copy._replace(is_own=is_own))


class Snapshot(NamedTuple):
    label: Label
    slab: Slab

    def is_whole(self) -> bool:
        return self.slab.token == self.label.token

    def payload(self) -> Tensor:
        return self.slab.data[ALIGNMENT : self.label.size]

    def image(self) -> Image:
        packing = pickle.loads(self.label.packing)
        views = [
            self.slab.data[offset : offset + math.prod(shape) * entry.dtype.itemsize].view(entry.dtype).view(shape)
            for entry, shape, offset in packing
        ]
        return Image(self.label.skeleton, [entry for entry, _, _ in packing], views)


class Snapshots:
    """The copy runs behind the step's compute, which changes neither the parameters nor the optimizer's state.

    A version overwrites the one that is two before it. By then a vote has said that all ranks have the one between.
    """

    def __init__(self, state: State, background: Background) -> None:
        self._state, self._background = state, background
        self._slots: dict[int, Snapshot] = {}  # by the version's parity
        self._views: dict[int, list[Tensor]] = {}  # of each slot's tensors
        self._entries: list[Entry] = []  # those of the last snapshot, for which the next four fields hold
        self._packing, self._size = pickle.dumps([]), ALIGNMENT
        self._steady: list[int] = []  # the tensors that are copied in the background
        self._changing: list[int] = []  # and the others
        self._next_slab: Slab | None = None
        self._filling: Future[None] | None = None
        device = state.model.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._parameters = {("model", name) for name in state.model.all_parameter_names()}

    def take(self, is_replayed: bool = False) -> None:
        self.wait()
        image, progress = self._state.capture(), self._state.progress
        if image.entries != self._entries:
            self._pack(image)
        copy = Copy(self._state.model.shard, progress.version, progress.steps, True, is_replayed)
        snapshot = self._make_room(Label(copy, secrets.randbits(63) + 1, self._size, image.skeleton, self._packing))
        if (views := self._views.get(progress.version % 2)) is None:
            views = self._views[progress.version % 2] = snapshot.image().tensors
        for index in self._changing:
            views[index].copy_(image.tensors[index], non_blocking=True)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._filling = self._background.submit(lambda: self._fill(snapshot, views, image.tensors))

    def _pack(self, image: Image) -> None:
        sizes = (-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in image.tensors)
        *offsets, self._size = itertools.accumulate(sizes, initial=ALIGNMENT)
        is_steady = list(map(self._is_steady, image.entries, image.tensors))
        self._steady = [index for index, each in enumerate(is_steady) if each]
        self._changing = [index for index, each in enumerate(is_steady) if not each]
        shapes = [tuple(tensor.shape) for tensor in image.tensors]
        self._entries, self._packing = (
            image.entries,
            pickle.dumps(list(zip(image.entries, shapes, offsets, strict=True))),
        )

    def _is_steady(self, entry: Entry, tensor: Tensor) -> bool:
        """A forward pass may change the model's buffers, and the small ones of a module in also."""
        if entry.path[0] == "also":
            return tensor.nbytes > SMALL
        return entry.path[0] == "optimizer" or entry.path in self._parameters

    def _fill(self, snapshot: Snapshot, views: list[Tensor], tensors: list[Tensor]) -> None:
        pairs = [(views[index], tensors[index]) for index in self._steady]
        if self._stream is None:
            torch._foreach_copy_([view for view, _ in pairs], [tensor for _, tensor in pairs])
        else:
            time.sleep(HEAD_START if snapshot.label.size > BATCH else 0)
            with torch.cuda.stream(self._stream):
                for destinations, sources in _batches(pairs):
                    torch._foreach_copy_(destinations, sources, non_blocking=True)
                    (copied := torch.cuda.Event(blocking=True)).record()
                    copied.synchronize()
        snapshot.slab.token = snapshot.label.token

    def adopt(self, label: Label, slab: Slab) -> None:
        """Takes over a dead rank's snapshot, whose slab this process has claimed."""
        self._make_room(label.as_own(), slab)
        self._prepare_next_slab(label)

    @contextlib.contextmanager
    def receiving(self, label: Label) -> Iterator[Tensor]:
        """Yields the place for the payload of another rank's snapshot, which then becomes this rank's own."""
        snapshot = self._make_room(label.as_own())
        self._prepare_next_slab(label)
        yield snapshot.payload()
        snapshot.slab.token = label.token

    def _prepare_next_slab(self, label: Label) -> None:
        if len(self._slots) < 2:
            self._next_slab = Slab.of_size(label.size)

    def _make_room(self, label: Label, slab: Slab | None = None) -> Snapshot:
        """Puts a snapshot in its slot. Its tensors are yet to be written, unless its slab is given."""
        parity = label.copy.version % 2
        old = self._slots.pop(parity, None)
        if old:
            old.slab.token = 0
        if slab or not old or old.label.packing != label.packing:
            self._views.pop(parity, None)
        slab, self._next_slab = slab or (old.slab if old else self._next_slab), None
        del old
        if not slab or slab.size < label.size:
            slab = Slab.of_size(label.size)
        if self._stream:
            with torch.cuda.device(self._stream.device):
                slab.pin()
        self._slots[parity] = Snapshot(label, slab)
        return self._slots[parity]

    def wait(self) -> None:
        """Returns once the state may change."""
        if self._filling:
            self._filling.result()

    def all(self) -> list[Snapshot]:
        self.wait()
        return [each for each in self._slots.values() if each.is_whole()]

    def get(self, version: int) -> Snapshot:
        return self._slots[version % 2]

    def forget_after(self, version: int) -> None:
        for each in self.all():
            if each.label.copy.version > version:
                each.slab.token = 0

    def close(self) -> None:
        self._slots.clear()
        self._views.clear()
        self._next_slab = None


def _batches(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Cuts and joins pairs of a destination and a source into batches of about BATCH bytes."""
    destinations: list[Tensor] = []
    sources: list[Tensor] = []
    size = 0
    for view, tensor in pairs:
        count = -(-view.nbytes // BATCH)
        for destination, source in (
            zip(view.chunk(count), tensor.chunk(count), strict=True) if count > 1 else [(view, tensor)]
        ):
            if size + destination.nbytes > BATCH and destinations:
                yield destinations, sources
                destinations, sources, size = [], [], 0
            destinations.append(destination)
            sources.append(source)
            size += destination.nbytes
    yield destinations, sources
