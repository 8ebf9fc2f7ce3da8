"""Descriptions of operations. Creating one runs nothing, and Comm.do or Comm.start may run it any number of times.

Where a buffer has a block for each rank, the blocks are contiguous, and have equal lengths unless counts are given.
An operation works in place if dst is src, or if the smaller of the two is this rank's block of the larger.

With quantized=8 or 4, a sum or an average of floats rounds what crosses hosts to that many bits. With error_feedback
as well, it overwrites src with this rank's share of what the rounding lost. docs/quantization.md has the rules.
"""

import array
from collections.abc import Sequence
from ctypes import byref, c_int
from typing import Any, Literal

from ._buffer import Buffer, buffer_of
from ._errors import InvalidArgument
from ._library import Operation, Side, check, lib, number, sizes

Reduction = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"] | float
"""A number means a scaled sum: each rank's elements are multiplied by that rank's number, and then added."""

Counts = Sequence[int] | None

# The kinds in tutti.h. A kind plus 1 is its V form, which has a count for each rank.
_BARRIER, _ALL_REDUCE, _REDUCE, _BROADCAST, _ALL_GATHER = 1, 2, 3, 4, 5
_REDUCE_SCATTER, _ALL_TO_ALL, _GATHER, _SCATTER, _SEND, _RECV = 7, 9, 11, 13, 15, 16

_REDUCTIONS = {
    "sum": 0,
    "prod": 1,
    "max": 2,
    "min": 3,
    "avg": 4,
    "and": 0x7FFFFFF0,
    "or": 0x7FFFFFF1,
    "xor": 0x7FFFFFF2,
}
_SCALED_SUM = 0x7FFFFFF3
_OF_BOOLS = {"sum": "max", "prod": "min", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}

_PLAIN = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2".split()
_UINT8 = _PLAIN.index("uint8")
# Maps each dtype to the library's type code, and to the number of values of that type in one element.
_TYPES = {
    **{name: (code, 1) for code, name in enumerate(_PLAIN)},
    "int16": (14, 1),
    "uint16": (15, 1),
    "bool": (_UINT8, 1),
    **{f"complex{2 * bits}": (_PLAIN.index(f"float{bits}"), 2) for bits in (16, 32, 64)},
}
QUANTIZABLE = ("float32", "bfloat16", "float16")

_NO_BUFFER = Buffer(0, 0, "uint8", 1, False, True, None)


def _reduction(op: Reduction, dtype: str) -> tuple[int, float]:
    if isinstance(op, str) and op not in _REDUCTIONS:
        raise InvalidArgument(f"there is no reduction {op!r}: want a number, or one of {', '.join(_REDUCTIONS)}")
    if dtype == "bool" and op in _OF_BOOLS:
        return _REDUCTIONS[_OF_BOOLS[str(op)]], 0
    if (
        dtype == "bool"
        or dtype not in _TYPES
        or _TYPES[dtype][1] > 1
        and isinstance(op, str)
        and op not in ("sum", "avg")
    ):
        raise InvalidArgument(f"tutti does not support the reduction {op!r} of {dtype}")
    return (_REDUCTIONS[op], 0) if isinstance(op, str) else (_SCALED_SUM, op)


def check_bits(bits: object) -> int:
    if bits not in (8, 4):
        raise InvalidArgument(f"a quantized reduction has 8 or 4 bits, and not {bits!r}")
    return 8 if bits == 8 else 4


def _quantized(code: int, bits: int | None, error_feedback: bool, src: Buffer) -> int:
    if bits is None:
        raise InvalidArgument("error_feedback needs quantized=8 or quantized=4")
    if src.dtype not in QUANTIZABLE:
        raise InvalidArgument(f"a quantized reduction takes float32, bfloat16 or float16, and not {src.dtype}")
    if error_feedback and not src.writable:
        raise InvalidArgument("error feedback overwrites src, which is read-only")
    made = c_int()
    check(lib.tuttiRedOpQuantize(byref(made), code, check_bits(bits), bool(error_feedback)))
    return made.value


class Op:
    """An operation, for Comm.do and Comm.start."""

    __slots__ = ("_buffers", "_counts", "_value")

    def __init__(
        self,
        kind: int,
        dst: Any,
        src: Any,
        op: Reduction | None = None,
        rank: int = 0,
        tag: int = 0,
        dst_counts: Counts = None,
        src_counts: Counts = None,
        quantized: int | None = None,
        error_feedback: bool = False,
    ) -> None:
        to = _NO_BUFFER if dst is None else buffer_of(dst)
        source = to if src is dst else _NO_BUFFER if src is None else buffer_of(src)
        reference = source if dst is None else to
        if src is not None and (source.dtype != reference.dtype or source.on_device != reference.on_device):
            raise InvalidArgument(
                f"dst and src must be alike, on the host or on a device: {to.dtype} and {source.dtype}"
            )
        if not to.writable:
            raise InvalidArgument("dst is read-only")
        datatype, width = _TYPES.get(reference.dtype, (_UINT8, reference.itemsize))
        code, factor = (0, 0.0) if op is None else _reduction(op, reference.dtype)
        if quantized is not None or error_feedback:
            code = _quantized(code, quantized, error_feedback, source)
        self._buffers = to, source
        self._counts: list[array.array[int]] = []
        self._value = Operation(
            kind + (dst_counts is not None or src_counts is not None),
            datatype,
            code,
            number(rank, "rank"),
            number(tag, "tag"),
            reference.on_device,
            factor,
            self._side(to, width, dst_counts),
            self._side(source, width, src_counts),
        )

    def _side(self, buffer: Buffer, width: int, counts: Counts) -> Side:
        if counts is None or len(counts) == 0:
            return Side(buffer.address, buffer.length * width)
        self._counts.append(sizes([number(count, "count", 1 << 63) * width for count in counts], "counts"))
        return Side(buffer.address, buffer.length * width, self._counts[-1].buffer_info()[0])


def all_reduce(
    dst: Any, src: Any, op: Reduction = "sum", *, quantized: int | None = None, error_feedback: bool = False
) -> Op:
    """Combines every rank's src into every rank's dst."""
    return Op(_ALL_REDUCE, dst, src, op, quantized=quantized, error_feedback=error_feedback)


def reduce(dst: Any, src: Any, op: Reduction = "sum", *, root: int) -> Op:
    """Combines every rank's src into the root's dst. On other ranks dst may be None."""
    return Op(_REDUCE, dst, src, op, root)


def reduce_scatter(
    dst: Any,
    src: Any,
    op: Reduction = "sum",
    *,
    counts: Counts = None,
    quantized: int | None = None,
    error_feedback: bool = False,
) -> Op:
    """Combines block i of every rank's src into the dst of rank i."""
    return Op(_REDUCE_SCATTER, dst, src, op, src_counts=counts, quantized=quantized, error_feedback=error_feedback)


def broadcast(dst: Any, src: Any, *, root: int) -> Op:
    """Copies the root's src to every rank's dst. On other ranks src may be None."""
    return Op(_BROADCAST, dst, src, rank=root)


def all_gather(dst: Any, src: Any, *, counts: Counts = None) -> Op:
    """Copies the src of rank i to block i of every rank's dst."""
    return Op(_ALL_GATHER, dst, src, dst_counts=counts)


def all_to_all(dst: Any, src: Any, *, dst_counts: Counts = None, src_counts: Counts = None) -> Op:
    """Copies block j of the src of rank i to block i of the dst of rank j. All ranks give both counts, or neither."""
    return Op(_ALL_TO_ALL, dst, src, dst_counts=dst_counts, src_counts=src_counts)


def gather(dst: Any, src: Any, *, root: int, counts: Counts = None) -> Op:
    """Copies the src of rank i to block i of the root's dst. On other ranks dst may be None, and counts empty."""
    return Op(_GATHER, dst, src, rank=root, dst_counts=counts)


def scatter(dst: Any, src: Any, *, root: int, counts: Counts = None) -> Op:
    """Copies block i of the root's src to the dst of rank i. On other ranks src may be None, and counts empty."""
    return Op(_SCATTER, dst, src, rank=root, src_counts=counts)


def send(src: Any, peer: int, tag: int = 0) -> Op:
    """Sends src to a peer. It may wait for the peer's recv, so ranks that exchange should pass both to one call."""
    return Op(_SEND, None, src, rank=peer, tag=tag)


def recv(dst: Any, peer: int, tag: int = 0) -> Op:
    """Receives a peer's next send with that tag, which must have the type and length of dst."""
    return Op(_RECV, dst, None, rank=peer, tag=tag)


def barrier() -> Op:
    """Finishes on a rank only after every rank has started it."""
    return Op(_BARRIER, None, None)
