"""What a transfer moves, and its form in C."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from .._errors import InvalidArgument
from .._library import number, sizes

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


class Options(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("dst_head", "src_head", "heads")),
        *((name, c_void_p) for name in ("after", "event")),
        ("device", c_int),
    )


class Transfer(ctypes.Structure):
    _fields_ = (
        ("count", c_size_t),
        *((name, c_void_p) for name in ("ranges", "dst", "src")),
        *((name, c_size_t) for name in ("first_layer", "layers")),
        ("note", c_char_p),
        ("note_size", c_size_t),
    )


def describe(what: What, note: bytes | None) -> tuple[Transfer, Options]:
    transfer, options = Transfer(), Options()
    if isinstance(what, Blocks):
        transfer.lists = dst, src = sizes(what.dst, "blocks"), sizes(what.src, "blocks")
        if len(dst) != len(src):
            raise InvalidArgument(f"{len(src)} blocks are to go to {len(dst)}")
        transfer.count, transfer.dst, transfer.src = len(dst), dst.address, src.address
        transfer.first_layer = number(what.first_layer, "first layer")
        transfer.layers = number(what.layers, "number of layers")
        options.dst_head = number(what.dst_head, "destination's head")
        options.src_head = number(what.src_head, "source's head")
        options.heads = number(what.heads, "number of heads")
    else:
        transfer.lists = ranges = sizes(_flattened(what), "offsets and sizes")
        transfer.count, transfer.ranges = len(ranges) // 3, ranges.address
    if note is not None:
        transfer.note = note = note_bytes(note)
        transfer.note_size = len(note)
    return transfer, options


def note_bytes(note: bytes) -> bytes:
    if not isinstance(note, bytes | bytearray | memoryview):
        raise InvalidArgument(f"a note is bytes, and not {type(note).__name__}")
    return bytes(note)


def _flattened(ranges: Any) -> Numbers:
    if len(shape := getattr(ranges, "shape", ())) == 2 and shape[1] == 3:
        return ranges.reshape(-1)
    try:
        if set(map(len, ranges)) <= {3}:
            return list(itertools.chain.from_iterable(ranges))
    except TypeError:
        pass
    raise InvalidArgument("want Blocks, or ranges that each have a destination, a source and a size")
