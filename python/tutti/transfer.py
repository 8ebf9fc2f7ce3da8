"""One-sided copies between the regions of linked agents, by the rules of Go's package transfer. Sizes are in bytes."""

import ctypes
import math
import time
import weakref
from collections.abc import Sequence
from ctypes import addressof, byref, c_char, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ._buffer import Buffer, buffer_of
from ._errors import InvalidArgument
from ._library import IN_PROGRESS, SLICE_MS, check, interruptibly, lib, number, reason_name, sizes, time_limit
from ._request import Request

__all__ = ["Agent", "Blocks", "Event", "Grant", "Handle", "Layout", "Range", "Region", "alloc"]

Access = Literal["private", "read_only", "writable"]

_ADDRESS_BYTES, _HANDLE_BYTES = 288, 640

# Peers may access a region until it is deregistered, so this keeps its memory alive even if the program drops it.
_registered: dict["Agent", set["Region"]] = {}


class Layout(NamedTuple):
    """Block b of layer l starts at l * layer_stride + b * block_stride. Strides of 0 mean contiguous."""

    layers: int
    blocks: int
    block_size: int
    layer_stride: int = 0
    block_stride: int = 0


class Range(NamedTuple):
    dst: int
    src: int
    size: int


class Blocks(NamedTuple):
    """Copies block src[i] to block dst[i], in that many layers from first_layer on. layers=0 means all."""

    dst: Sequence[int]
    src: Sequence[int]
    first_layer: int = 0
    layers: int = 0


class Event(NamedTuple):
    kind: str
    """linked, unlinked or notified."""
    peer: str
    region: str
    note: bytes
    reason: str | None
    """For an unlink: None if both ends agreed, and stale if the peer died."""


class _Event(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("reason", c_int),
        ("peer", c_char * _ADDRESS_BYTES),
        ("region", c_char * 256),
        ("note_size", c_size_t),
        ("note", ctypes.c_ubyte * 16384),
    )


class _Transfer(ctypes.Structure):
    _fields_ = (
        ("count", c_size_t),
        ("ranges", c_void_p),
        ("dst", c_void_p),
        ("src", c_void_p),
        ("first_layer", c_size_t),
        ("layers", c_size_t),
        ("note", c_char_p),
        ("note_size", c_size_t),
    )


def _text_buffer(text: str = "") -> "ctypes.Array[c_char]":
    return ctypes.create_string_buffer(text.encode()[: _HANDLE_BYTES - 1], _HANDLE_BYTES)


def _access(access: Access) -> int:
    kinds = ("private", "read_only", "writable")
    if access not in kinds:
        raise InvalidArgument(f"the access is {access!r}: want one of {', '.join(kinds)}")
    return kinds.index(access)


@dataclass(frozen=True)
class Handle:
    """Names a peer's region, or a grant on it. Send its text to other processes in any way you like."""

    text: str

    @property
    def peer(self) -> str:
        """The address to link to. Its host may be a list of IP addresses, which link tries in turn."""
        address = _text_buffer()
        check(lib.tuttiHandleInfo(_text_buffer(self.text), address, byref(c_size_t()), None))
        return address.value.decode()


class Grant:
    """Gives a peer that has this grant's handle access to some blocks, until the grant is revoked."""

    def __init__(self, own: c_void_p, handle: Handle) -> None:
        self._pointer, self.handle = own, handle

    def revoke(self) -> None:
        """Returns once no transfer under this grant can change another byte. The peer may be stopped or dead."""
        lib.tuttiGrantRevoke(self._pointer)  # It fails only if the grant is gone already.

    def __enter__(self) -> "Grant":
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()


class Region:
    """Memory that an agent has registered."""

    def __init__(self, agent: "Agent", own: c_void_p, buffer: Buffer) -> None:
        _registered.setdefault(agent, set()).add(self)
        self._agent, self._pointer, self._buffer = agent, own, buffer
        check(lib.tuttiRegionHandle(own, text := _text_buffer()))
        self.handle = Handle(text.value.decode())

    def grant(self, access: Access, blocks: Sequence[int]) -> Grant:
        own, text = c_void_p(), _text_buffer()
        if access == "writable":
            self._must_be_writable()
        check(
            lib.tuttiRegionGrant(
                byref(own), text, self._pointer, _access(access), sizes(blocks, "block"), c_size_t(len(blocks))
            )
        )
        return Grant(own, Handle(text.value.decode()))

    def revoke(self) -> None:
        """Ends all peers' access, and returns once no peer can change another byte."""
        check(lib.tuttiRegionRevoke(self._pointer))

    def deregister(self) -> None:
        lib.tuttiRegionDeregister(self._pointer)  # It fails only if the region is gone already.
        _registered.get(self._agent, set()).discard(self)

    def _must_be_writable(self) -> None:
        if not self._buffer.writable:
            raise InvalidArgument("the region's buffer is read-only")


class Agent:
    """One process's endpoint for transfers. Timeouts are in seconds.

    The address is host:port, and ":0" means every interface and any port. The secret defaults to TUTTI_SECRET.
    """

    def __init__(self, address: str = ":0", secret: str | None = None) -> None:
        self._pointer = c_void_p()
        check(lib.tuttiAgentListen(byref(self._pointer), address.encode(), None if secret is None else secret.encode()))
        check(lib.tuttiAgentAddress(self._pointer, text := _text_buffer()))
        self.address: str = text.value.decode()

    def register(self, name: str, data: Any, access: Access = "private", layout: Layout | None = None) -> Region:
        buffer, own = buffer_of(data), c_void_p()
        if access == "writable" and not buffer.writable:
            raise InvalidArgument("the buffer is read-only")
        buffer.wait_until_ready()
        place = c_void_p(buffer.address), c_size_t(buffer.length * buffer.itemsize)
        check(
            lib.tuttiRegionRegister(
                byref(own),
                self._pointer,
                name.encode(),
                *place,
                _access(access),
                layout and sizes(Layout(*layout), "layout"),
            )
        )
        return Region(self, own, buffer)

    def link(self, *peers: str, timeout: float | None = None) -> None:
        """Links to every peer that can be reached, and then raises the first failure, if any."""
        interruptibly(timeout, lib.tuttiAgentLink, self._pointer, _strings(peers), len(peers), None)

    def unlink(self, *peers: str, force: bool = False, timeout: float | None = None) -> None:
        """Closes the links to peers. Their transfers finish first, unless force is set."""
        interruptibly(timeout, lib.tuttiAgentUnlink, self._pointer, _strings(peers), len(peers), force, None)

    def lookup(self, peer: str, name: str, *, timeout: float | None = None) -> Handle:
        interruptibly(
            timeout, lib.tuttiAgentLookup, self._pointer, peer.encode(), name.encode(), text := _text_buffer()
        )
        return Handle(text.value.decode())

    def push(
        self,
        dst: Handle,
        src: Region,
        what: Blocks | Sequence[Range],
        *,
        note: bytes | None = None,
        timeout: float | None = None,
    ) -> Request:
        """Starts to copy to a peer, who gets the note as an event after the data."""
        return _start(lib.tuttiPush, _text_buffer(dst.text), src._pointer, what, note, timeout)

    def pull(
        self,
        dst: Region,
        src: Handle,
        what: Blocks | Sequence[Range],
        *,
        note: bytes | None = None,
        timeout: float | None = None,
    ) -> Request:
        """Starts to copy from a peer."""
        dst._must_be_writable()
        return _start(lib.tuttiPull, dst._pointer, _text_buffer(src.text), what, note, timeout)

    def next_event(self, timeout: float | None = None) -> Event | None:
        """Returns the next event, or None if there is none within timeout."""
        deadline, got = math.inf if timeout is None else time.monotonic() + timeout, _Event()
        while True:
            left = max(deadline - time.monotonic(), 0)
            result = lib.tuttiAgentNextEvent(self._pointer, byref(got), math.ceil(min(SLICE_MS, 1000 * left)))
            if result != IN_PROGRESS:
                check(result)
                kind, note = ("linked", "unlinked", "notified")[got.kind - 1], bytes(got.note)[: got.note_size]
                return Event(kind, got.peer.decode(), got.region.decode(), note, reason_name(got.reason))
            if left == 0:
                return None

    def close(self) -> None:
        own, self._pointer = self._pointer, c_void_p()
        if own:
            result = lib.tuttiAgentClose(own)
            _registered.pop(self, None)
            check(result)

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _strings(texts: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _start(
    function: Any, dst: object, src: object, what: Blocks | Sequence[Range], note: bytes | None, timeout: float | None
) -> Request:
    if isinstance(what, Blocks):
        if len(what.dst) != len(what.src):
            raise InvalidArgument(f"{len(what.src)} blocks are to go to {len(what.dst)}")
        lists = [sizes(what.dst, "block"), sizes(what.src, "block")]
        transfer = _Transfer(
            len(what.dst),
            None,
            *map(addressof, lists),
            number(what.first_layer, "layer"),
            number(what.layers, "number of layers"),
        )
    else:
        lists = [sizes([value for each in what for value in Range(*each)], "offset or size")]
        transfer = _Transfer(len(what), addressof(lists[0]))
    transfer.note, transfer.note_size = note, len(note or b"")
    request = c_void_p()
    with time_limit(timeout):
        check(function(dst, src, byref(transfer), byref(request)))
    return Request(request, None)


def alloc(size: int) -> memoryview:
    """Returns memory that an agent on the same host can copy from without staging. Wrap it with numpy.frombuffer."""
    address = c_void_p()
    check(lib.tuttiShareableAlloc(byref(address), c_size_t(number(size, "size", 1 << 63))))
    memory = (c_char * size).from_address(address.value or 0)
    weakref.finalize(memory, lib.tuttiShareableFree, address).atexit = False  # type: ignore[misc]
    return memoryview(memory).cast("B")
