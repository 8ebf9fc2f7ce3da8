"""The agent, which registers regions, links to peers and starts transfers."""

import ctypes
import math
import time
from collections.abc import Iterable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from typing import Any

from .._errors import Error, InvalidArgument
from .._library import IN_PROGRESS, SLICE_MS, check, interruptibly, lib, time_limit
from .._request import Request, have_ended
from ._handle import CacheLayout, Handle, Layout, encoded, handle_bytes, text_buffer
from ._lists import What, describe, note_bytes
from ._memory import Array, contiguous, layers_of
from ._region import Access, Region, access_code
from ._reports import Event, Peer, RawEvent, RawPeer, Stats

# Peers may access a region until it is deregistered, so this keeps its memory alive even if the program drops it.
_registered: dict["Agent", set[Region]] = {}

Condition = Request | Any
"""What a transfer can wait for: a Request, or a torch.cuda.Event that has been recorded."""


class Agent:
    """One process's endpoint for transfers. Timeouts are in seconds.

    The address is host:port, and ":0" means every interface and any port. The secret defaults to TUTTI_SECRET.
    """

    def __init__(self, address: str = ":0", secret: str | None = None) -> None:
        self._pointer = c_void_p()
        check(lib.tuttiAgentListen(byref(self._pointer), address.encode(), None if secret is None else secret.encode()))
        check(lib.tuttiAgentAddress(self._pointer, text := text_buffer()))
        self.address: str = text.value.decode()

    def register(self, name: str, data: Any, access: Access = "private", layout: Layout | None = None) -> Region:
        """Registers a contiguous tensor, array or buffer, on the host or on a GPU."""
        array = contiguous(data)
        if layout is not None and not layout[0]:
            raise InvalidArgument("the layout has no layers")
        return self._register(name, [array], array.size, access, layout or Layout(1, 1, array.size))

    def register_cache(
        self, name: str, layers: Iterable[Any], access: Access = "private", *, head_axis: int | None = None
    ) -> Region:
        """Registers a paged cache that has a tensor or an array for each layer, all alike and on one device.

        The first axis of a layer counts its blocks. Layers may be separate, or strided views of one buffer.
        To slice blocks by head, give the axis of a layer that counts the heads. Transfers take only Blocks.
        """
        arrays, layout = layers_of(layers, head_axis)
        reach = (layout.blocks - 1) * layout.block_stride + layout.block_size
        return self._register(name, arrays, reach, access, layout)

    def _register(self, name: str, memory: list[Array], size: int, access: Access, layout: Layout) -> Region:
        own, addresses = c_void_p(), (c_void_p * len(memory))(*(array.address for array in memory))
        buffers = addresses, c_size_t(len(memory)), c_size_t(size)
        described = access_code(access, memory), byref(CacheLayout.of(layout, memory[0].dtype))
        check(lib.tuttiRegionRegisterCache(byref(own), self._pointer, encoded(name, "name"), *buffers, *described))
        return Region(own, memory, _registered.setdefault(self, set()))

    def link(self, *peers: str, timeout: float | None = None) -> None:
        """Links to every peer that can be reached, and then raises the first failure, if any."""
        interruptibly(timeout, lib.tuttiAgentLink, self._pointer, _addresses(peers), len(peers), None)

    def start_link(self, *peers: str, timeout: float | None = None) -> Request:
        """Is link in the background. Transfers can wait for it with after."""
        return _started(timeout, lib.tuttiAgentStartLink, self._pointer, _addresses(peers), len(peers))

    def unlink(self, *peers: str, force: bool = False, timeout: float | None = None) -> None:
        """Closes the links to peers. Their transfers finish first, unless force is set."""
        interruptibly(timeout, lib.tuttiAgentUnlink, self._pointer, _addresses(peers), len(peers), force, None)

    def lookup(self, peer: str, name: str, *, timeout: float | None = None) -> Handle:
        sought = encoded(peer, "address"), encoded(name, "name")
        interruptibly(timeout, lib.tuttiAgentLookup, self._pointer, *sought, text := text_buffer())
        return Handle(text.value.decode())

    def push(
        self,
        dst: Handle,
        src: Region,
        what: What,
        *,
        note: bytes | None = None,
        after: Condition | None = None,
        timeout: float | None = None,
    ) -> Request:
        """Starts to copy to a peer, who gets the note as an event after the data.

        The call returns at once. With after, the copy begins only when that request has succeeded, or when the GPU has
        passed that event. Give one if a kernel is still to write the source, or to use the destination of a pull.
        """
        return _start(lib.tuttiPushWith, (handle_bytes(dst), src._pointer), what, note, after, timeout)

    def pull(
        self,
        dst: Region,
        src: Handle,
        what: What,
        *,
        note: bytes | None = None,
        after: Condition | None = None,
        timeout: float | None = None,
    ) -> Request:
        """Starts to copy from a peer, as push does to one."""
        if not dst._writable:
            raise InvalidArgument("the region's buffer is read-only")
        return _start(lib.tuttiPullWith, (dst._pointer, handle_bytes(src)), what, note, after, timeout)

    def notify(self, peer: str, note: bytes, *, timeout: float | None = None) -> Request:
        """Starts to send a linked peer a note without data."""
        note = note_bytes(note)
        address = encoded(peer, "address")
        return _started(timeout, lib.tuttiAgentNotify, self._pointer, address, note, c_size_t(len(note)))

    def renew(self, grant: Handle, *, timeout: float | None = None) -> Request:
        """Asks a linked peer to start the lease of its grant over."""
        return _started(timeout, lib.tuttiAgentRenew, self._pointer, handle_bytes(grant))

    def next_event(self, timeout: float | None = None) -> Event | None:
        """Returns the next event, or None if there is none within timeout."""
        deadline, got = math.inf if timeout is None else time.monotonic() + timeout, RawEvent()
        while True:
            left = max(deadline - time.monotonic(), 0)
            result = lib.tuttiAgentNextEvent(self._pointer, byref(got), math.ceil(min(SLICE_MS, 1000 * left)))
            if result != IN_PROGRESS:
                check(result)
                return got.event()
            if left == 0:
                return None

    def peers(self) -> list[Peer]:
        """Describes the present links, by address."""
        count = c_size_t()
        while True:
            room = (RawPeer * count.value)()
            check(lib.tuttiAgentPeers(self._pointer, room, c_size_t(len(room)), byref(count)))
            if count.value <= len(room):
                return [raw.peer() for raw in room[: count.value]]

    def stats(self) -> Stats:
        check(lib.tuttiAgentStats(self._pointer, counts := (c_uint64 * len(Stats._fields))()))
        return Stats(*counts)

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


def _addresses(peers: Sequence[str]) -> "ctypes.Array[c_char_p]":
    return (c_char_p * len(peers))(*(encoded(peer, "address") for peer in peers))


def _started(timeout: float | None, function: Any, *arguments: Any, keep: object = None) -> Request:
    request = c_void_p()
    if timeout is None:
        check(function(*arguments, byref(request)))
    else:
        with time_limit(timeout):
            check(function(*arguments, byref(request)))
    return Request(request, keep)


def _start(
    function: Any,
    ends: tuple[object, object],
    what: What,
    note: bytes | None,
    after: Condition | None,
    timeout: float | None,
) -> Request:
    def start(request: int = 0, event: int = 0, device: int = 0) -> Request:
        transfer, options, _lists = describe(what, note, (request, event, device))  # The library copies the lists.
        return _started(timeout, function, *ends, transfer, options, keep=after if event else None)

    if after is None:
        return start()
    if not isinstance(after, Request):
        if not getattr(after, "cuda_event", None):
            raise InvalidArgument(f"after is {after!r}: want a Request, or a torch.cuda.Event that has been recorded")
        return start(event=after.cuda_event, device=after.device.index)
    if handle := after._handle:
        try:
            return start(request=handle.value or 0)
        except InvalidArgument:
            if not all(have_ended([after])):  # Otherwise another thread may have just freed the handle.
                raise
    try:
        after.wait()
    except Error as error:
        return Request._failed(error)
    return start()
