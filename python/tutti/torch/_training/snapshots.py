"""A rank's state at the entry of its last two calls, in host memory that other processes can map."""

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import os
import pickle
import secrets
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from .background import Background
from .recovery import Copy
from .state import Entry, Image, State

ALIGNMENT = 64
SMALL = 64 << 10


class Address(NamedTuple):
    """Says how another process of the same host can open a slab."""

    process: int
    descriptor: int
    inode: int


class Slab:
    """Memory that lasts while any process has it open. Its first bytes name the snapshot that it holds, or are 0."""

    def __init__(self, descriptor: int, is_own: bool) -> None:
        self._descriptor, self.is_own = descriptor, is_own
        weakref.finalize(self, os.close, descriptor)
        found = os.fstat(descriptor)
        self.size, self.address = found.st_size, Address(os.getpid(), descriptor, found.st_ino)
        self._is_pinned = False

    @staticmethod
    def of_size(size: int) -> "Slab":
        # conda's Python lacks os.memfd_create. The flag is MFD_CLOEXEC.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tutti snapshot", 1)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, size)
        return Slab(descriptor, is_own=True)

    @staticmethod
    def at(address: Address) -> "Slab | None":
        """Returns None if the process is out of reach, as it is in another container."""
        path = f"/proc/{address.process}/fd/{address.descriptor}"
        try:
            if not os.readlink(path).startswith("/memfd:tutti snapshot"):
                return None
            slab = Slab(os.open(path, os.O_RDWR), is_own=False)
        except OSError:
            return None
        return slab if slab.address.inode == address.inode else None

    @property
    def token(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0))

    @token.setter
    def token(self, token: int) -> None:
        os.pwrite(self._descriptor, token.to_bytes(8), 0)

    @functools.cached_property
    def data(self) -> Tensor:
        mapping = mmap.mmap(self._descriptor, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        mapping.madvise(mmap.MADV_DONTFORK)
        return torch.frombuffer(mapping, dtype=torch.uint8)

    def pin(self) -> None:
        """Lets the current GPU copy to it in the background. Copies still work if CUDA refuses."""
        if not self._is_pinned:
            self._is_pinned = True
            driver, data = ctypes.CDLL("libcuda.so.1"), self.data
            if driver.cuMemHostRegister_v2(ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(self.size), 0) == 0:
                weakref.finalize(self, lambda: driver.cuMemHostUnregister(ctypes.c_void_p(data.data_ptr())))


class Label(NamedTuple):
    """Everything of a snapshot but its tensors."""

    copy: Copy
    token: int
    size: int
    skeleton: bytes
    packing: bytes
    """The pickle of a list that has an Entry, a shape and an offset for each tensor."""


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
        self._entries: list[Entry] = []  # those of the last snapshot, for which the next two fields hold
        self._packing, self._size = pickle.dumps([]), ALIGNMENT
        self._filling: Future[None] | None = None
        device = state.model.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._parameters = {("model", name) for name in state.model.names.values()}

    def take(self, is_replayed: bool = False) -> None:
        self.wait()
        image, progress = self._state.capture(), self._state.progress
        if image.entries != self._entries:
            self._pack(image)
        copy = Copy(self._state.model.shard, progress.version, progress.steps, True, is_replayed)
        snapshot = self._make_room(Label(copy, secrets.randbits(63) + 1, self._size, image.skeleton, self._packing))
        if (views := self._views.get(progress.version % 2)) is None:
            views = self._views[progress.version % 2] = snapshot.image().tensors
        later: list[tuple[Tensor, Tensor]] = []
        for entry, view, tensor in zip(image.entries, views, image.tensors, strict=True):
            if self._is_steady(entry, tensor):
                later.append((view, tensor))
            else:
                view.copy_(tensor, non_blocking=True)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._filling = self._background.submit(lambda: self._fill(snapshot, later))

    def _pack(self, image: Image) -> None:
        sizes = (-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in image.tensors)
        *offsets, self._size = itertools.accumulate(sizes, initial=ALIGNMENT)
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

    def _fill(self, snapshot: Snapshot, pairs: list[tuple[Tensor, Tensor]]) -> None:
        views, tensors = [view for view, _ in pairs], [tensor for _, tensor in pairs]
        if self._stream:
            with torch.cuda.stream(self._stream):
                torch._foreach_copy_(views, tensors, non_blocking=True)
                copied = torch.cuda.Event(blocking=True)
                copied.record()
                copied.synchronize()
        else:
            torch._foreach_copy_(views, tensors)
        snapshot.slab.token = snapshot.label.token

    @contextlib.contextmanager
    def receiving(self, label: Label) -> Iterator[Tensor]:
        """Yields the place for the payload of another rank's snapshot, which then becomes this rank's own."""
        snapshot = self._make_room(label._replace(copy=label.copy._replace(is_own=True)))
        yield snapshot.payload()
        snapshot.slab.token = label.token

    def _make_room(self, label: Label) -> Snapshot:
        """Returns a snapshot whose tensors are yet to be written."""
        parity = label.copy.version % 2
        old = self._slots.pop(parity, None)
        if old:
            old.slab.token = 0
        if not old or old.label.packing != label.packing:
            self._views.pop(parity, None)
        slab = old.slab if old and old.slab.size >= label.size else Slab.of_size(label.size)
        del old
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
