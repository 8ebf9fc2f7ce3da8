"""Allocates shareable memory."""

import weakref
from ctypes import byref, c_char, c_size_t, c_void_p

from ._library import check, lib, number


def alloc(size: int) -> memoryview:
    """Returns size bytes of zeroed memory, which the ranks and agents of the same host read without staging.

    Wrap it with numpy.frombuffer or torch.frombuffer. It takes a file descriptor, and is freed with its last view.
    """
    address = c_void_p()
    check(lib.tuttiShareableAlloc(byref(address), c_size_t(number(size, "size", 1 << 63))))
    memory = (c_char * size).from_address(address.value or 0)
    # The library refuses every call of a forked child, which therefore cannot free its parent's memory.
    weakref.finalize(memory, lib.tuttiShareableFree, address).atexit = False  # type: ignore[misc]
    return memoryview(memory).cast("B")
