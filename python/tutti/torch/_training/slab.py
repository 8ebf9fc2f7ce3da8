"""Host memory that a GPU can write in the background, and that outlives its process if another has it open."""

import ctypes
import fcntl
import functools
import mmap
import os
import threading
import weakref
from ctypes import c_size_t, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

NAME = "tutti snapshot"
MFD_CLOEXEC, MADV_POPULATE_WRITE = 1, 23

THREADS = 4
"""This many threads fault in a gigabyte in 0.23 s, where one takes 0.59 s. More are no faster."""
PIECE = 8 << 20
"""They take this much at a time, since each call keeps other threads from mapping memory."""

_libc = ctypes.CDLL(None, use_errno=True)


class Address(NamedTuple):
    """Says how another process of the same host can open a slab."""

    process: int
    descriptor: int
    inode: int


class Slab:
    """Only the slab's owner writes it. Its first 8 bytes are a token that names what it holds, or are 0."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        found = os.fstat(descriptor)
        self.size, self.address = found.st_size, Address(os.getpid(), descriptor, found.st_ino)
        self.is_own = self._is_pinned = False
        self._populating: list[threading.Thread] = []

    @staticmethod
    def of_size(size: int) -> "Slab":
        descriptor = _libc.memfd_create(NAME.encode(), MFD_CLOEXEC)  # conda's Python lacks os.memfd_create.
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, size)
        slab = Slab(descriptor)
        slab.claim()
        return slab

    @staticmethod
    def at(address: Address) -> "Slab | None":
        """Returns None if the process is out of reach, as it is in another container."""
        path = f"/proc/{address.process}/fd/{address.descriptor}"
        try:
            if not os.readlink(path).startswith(f"/memfd:{NAME}"):
                return None
            slab = Slab(os.open(path, os.O_RDWR))
        except OSError:
            return None
        return slab if slab.address.inode == address.inode else None

    def claim(self) -> bool:
        """Makes this process the owner, unless the last one is still alive. It begins to map the pages."""
        try:  # Unlike flock, this lock does not last while the GPU's driver frees a dead process's memory.
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.is_own = True
        starts = range(self.data.data_ptr(), self.data.data_ptr() + self.size, PIECE)
        for number in range(THREADS if len(starts) > 1 else 0):
            thread = threading.Thread(target=self._populate, args=(starts[number::THREADS], starts.stop), daemon=True)
            thread.start()
            self._populating.append(thread)
        return True

    def _populate(self, starts: range, end: int) -> None:
        for start in starts:
            _libc.madvise(c_void_p(start), c_size_t(min(PIECE, end - start)), MADV_POPULATE_WRITE)

    @property
    def token(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0))

    @token.setter
    def token(self, token: int) -> None:
        os.pwrite(self._descriptor, token.to_bytes(8), 0)

    @functools.cached_property
    def data(self) -> Tensor:
        mapping = mmap.mmap(self._descriptor, self.size)
        mapping.madvise(mmap.MADV_DONTFORK)
        return torch.frombuffer(mapping, dtype=torch.uint8)

    def pin(self) -> None:
        """Lets the current GPU copy to it at full speed. Copies still work if CUDA refuses."""
        if self._is_pinned:
            return
        for thread in self._populating:
            thread.join()
        self._is_pinned, driver, data = True, ctypes.CDLL("libcuda.so.1"), self.data
        if driver.cuMemHostRegister_v2(c_void_p(data.data_ptr()), c_size_t(self.size), 0) == 0:
            weakref.finalize(self, lambda: driver.cuMemHostUnregister(c_void_p(data.data_ptr())))
