"""Handles, and the layouts that they carry."""

import ctypes
from ctypes import byref, c_char, c_size_t
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import InvalidArgument
from .._library import check, lib, number

ADDRESS_BYTES, _HANDLE_BYTES = 288, 640


class Layout(NamedTuple):
    """Block b of layer l starts at l * layer_stride + b * block_stride. Strides of 0 mean contiguous."""

    layers: int
    blocks: int
    block_size: int
    layer_stride: int = 0
    block_stride: int = 0
    heads: int = 0
    """If this is not 0, a block has that many heads in each of its rows, and Blocks can slice it."""
    rows: int = 0
    """1 or 0 if a block holds its heads one after another. If it holds its tokens one after another, their number."""


class CacheLayout(ctypes.Structure):
    _fields_ = (("numbers", c_size_t * len(Layout._fields)), ("dtype", c_char * 24))

    @classmethod
    def of(cls, layout: Layout, dtype: str) -> "CacheLayout":
        numbers = tuple(number(value, name, 1 << 63) for name, value in Layout(*layout)._asdict().items())
        return cls(numbers, dtype.encode()[:23])


def encoded(text: str, what: str) -> bytes:
    """Returns a name or an address for C, which would silently cut it at a NUL."""
    if not isinstance(text, str) or "\0" in text:
        raise InvalidArgument(f"the {what} is {text!r}: want a string without a NUL")
    return text.encode(errors="surrogatepass")


def text_buffer() -> "ctypes.Array[c_char]":
    """Returns room for a handle or an address."""
    return ctypes.create_string_buffer(_HANDLE_BYTES)


@dataclass(frozen=True)
class Handle:
    """Names a peer's region, or a grant on it. Send its text to other processes in any way you like."""

    text: str

    @property
    def peer(self) -> str:
        """The address to link to. Its host may be a list of IP addresses, which link tries in turn."""
        check(lib.tuttiHandleInfo(handle_bytes(self), address := text_buffer(), byref(c_size_t()), None))
        return address.value.decode()

    @property
    def layout(self) -> Layout:
        return Layout(*self._cache_layout().numbers)

    @property
    def dtype(self) -> str:
        """PyTorch's name for the type of the elements, such as bfloat16. Only uint8 goes with other types."""
        return str(self._cache_layout().dtype.decode()) or "uint8"

    def named(self, grant: str) -> "Handle":
        """Returns the handle of the region's grant that has a name. It does not ask whether there is one."""
        check(lib.tuttiHandleNamed(text := text_buffer(), handle_bytes(self), encoded(grant, "grant's name")))
        return Handle(text.value.decode())

    def _cache_layout(self) -> CacheLayout:
        check(lib.tuttiHandleLayout(handle_bytes(self), byref(layout := CacheLayout())))
        return layout


def handle_bytes(handle: Handle) -> bytes:
    """Returns a tuttiHandle_t."""
    if not isinstance(handle, Handle):
        raise InvalidArgument(f"want a Handle, and not {type(handle).__name__}; Handle(text) makes one from its text")
    return encoded(handle.text, "handle's text").ljust(_HANDLE_BYTES, b"\0")
