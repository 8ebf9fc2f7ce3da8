"""What a transfer moves, and its form in C."""

import array
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._errors import InvalidArgument
from .._library import sizes

Numbers = Sequence[int] | Any
"""A sequence of integers, or an array or a tensor of them that has one dimension."""


class Range(NamedTuple):
    dst: int
    src: int
    size: int


class Blocks(NamedTuple):
    """Copies block src[i] to block dst[i], in that many layers from first_layer on. layers=0 means all.

    Unless heads is 0, only that many heads of each block move, from src_head on to dst_head on.
    """

    dst: Numbers
    src: Numbers
    first_layer: int = 0
    layers: int = 0
    dst_head: int = 0
    src_head: int = 0
    heads: int = 0


What = Blocks | Sequence[Range] | Any
"""Blocks, or ranges: a sequence of Range, or an array or a tensor with a row for each."""


# tuttiTransfer_t and tuttiTransferOptions_t. Packing them takes a fraction of the time of a ctypes.Structure, which
# matters because a server starts transfers with its caches cold.
_TRANSFER, _OPTIONS = struct.Struct("8N"), struct.Struct("5Ni")


def describe(what: What, note: bytes | None, after: tuple[int, int, int]) -> tuple[bytes, bytes, object]:
    """Returns a tuttiTransfer_t, its options, and the memory that it points into. after is the options' last fields."""
    text = None if note is None else array.array("B", note_bytes(note) + b"\0")
    noted = (text.buffer_info()[0], len(text) - 1) if text else (0, 0)
    if not isinstance(what, Blocks):
        ranges = sizes(_flattened(what), "offsets and sizes")
        transfer = _TRANSFER.pack(len(ranges) // 3, ranges.buffer_info()[0], 0, 0, 0, 0, *noted)
        return transfer, _OPTIONS.pack(0, 0, 0, *after), (ranges, text)
    dst, src = sizes(what.dst, "blocks"), sizes(what.src, "blocks")
    if len(dst) != len(src):
        raise InvalidArgument(f"{len(src)} blocks are to go to {len(dst)}")
    try:
        transfer = _TRANSFER.pack(len(dst), 0, dst.buffer_info()[0], src.buffer_info()[0], *what[2:4], *noted)
        return transfer, _OPTIONS.pack(*what[4:], *after), (dst, src, text)
    except (struct.error, TypeError, OverflowError):
        raise InvalidArgument(f"the layers and heads are {what[2:7]}: want integers that are not negative") from None


def note_bytes(note: bytes) -> bytes:
    if not isinstance(note, bytes | bytearray | memoryview):
        raise InvalidArgument(f"a note is bytes, and not {type(note).__name__}")
    return bytes(note)


def _flattened(ranges: Any) -> Numbers:
    if getattr(ranges, "ndim", 0) == 2 and ranges.shape[1] == 3:
        return ranges.reshape(-1)
    try:
        if set(map(len, ranges)) <= {3}:
            return list(itertools.chain.from_iterable(ranges))
    except TypeError:
        pass
    raise InvalidArgument("want Blocks, or ranges that each have a destination, a source and a size")
