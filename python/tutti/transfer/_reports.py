"""What an agent reports: its events, its links and its counters."""

import ctypes
from ctypes import c_char, c_int, c_size_t, c_uint64
from typing import NamedTuple

from .._library import reason_name
from ._handle import ADDRESS_BYTES


class Event(NamedTuple):
    kind: str
    """linked, unlinked, notified or expired."""
    peer: str
    region: str
    note: bytes
    reason: str | None
    """For an unlink: None if both ends agreed, and stale if the peer died."""

    @property
    def grant(self) -> str | None:
        """The name of the grant that has expired."""
        return self.note.decode(errors="surrogatepass") if self.kind == "expired" else None


class Peer(NamedTuple):
    """The link to another agent."""

    address: str
    state: str
    """ready, recovering or unlinking."""
    transport: str
    """shm, rdma or tcp."""
    rails: tuple[str, ...]
    """The local RDMA ports in use."""
    recoveries: int
    failovers: int
    bytes_sent: int
    bytes_received: int


class Stats(NamedTuple):
    """Sums over all the links that an agent has had. A link that ended without agreement is a failed unlink."""

    peers: int
    links: int
    failed_links: int
    unlinks: int
    failed_unlinks: int
    recoveries: int
    failovers: int
    bytes_sent: int
    bytes_received: int


class RawEvent(ctypes.Structure):
    _fields_ = (
        ("kind", c_int),
        ("reason", c_int),
        ("peer", c_char * ADDRESS_BYTES),
        ("region", c_char * 256),
        ("note_size", c_size_t),
        ("note", ctypes.c_ubyte * 16384),
    )

    def event(self) -> Event:
        kind = ("linked", "unlinked", "notified", "expired")[self.kind - 1]
        region, note = self.region.decode(errors="surrogatepass"), ctypes.string_at(self.note, self.note_size)
        return Event(kind, self.peer.decode(), region, note, reason_name(self.reason))


class RawPeer(ctypes.Structure):
    _fields_ = (
        ("address", c_char * ADDRESS_BYTES),
        ("state", c_char * 16),
        ("transport", c_char * 16),
        ("rails", c_char * 256),
        ("counts", c_uint64 * 4),
    )

    def peer(self) -> Peer:
        rails = tuple(filter(None, self.rails.decode().split(",")))
        return Peer(self.address.decode(), self.state.decode(), self.transport.decode(), rails, *self.counts)
