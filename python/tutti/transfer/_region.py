"""Regions, and grants on their blocks."""

import math
import numbers
import uuid
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Literal

from .._errors import InvalidArgument
from .._library import check, lib, sizes
from ._handle import Handle, encoded, text_buffer
from ._lists import Numbers
from ._memory import Array

Access = Literal["private", "read_only", "writable"]


def access_code(access: Access, memory: list[Array]) -> int:
    kinds = ("private", "read_only", "writable")
    if access not in kinds:
        raise InvalidArgument(f"the access is {access!r}: want one of {', '.join(kinds)}")
    if access == "writable" and not all(array.writable for array in memory):
        raise InvalidArgument("the region's buffer is read-only")
    return kinds.index(access)


def _milliseconds(lease: float) -> c_int64:
    if not (isinstance(lease, numbers.Real) and float(lease) > 0):
        raise InvalidArgument(f"a lease of {lease!r} s")
    return c_int64(math.ceil(min(lease, 1e9) * 1000))


class Grant:
    """Gives a peer that has this grant's handle access to some blocks, until the grant is revoked or expires."""

    def __init__(self, region: "Region", own: c_void_p, handle: Handle, name: str | None) -> None:
        self._region, self._pointer = region, own
        self.handle, self.name = handle, name

    def renew(self, lease: float) -> None:
        """Is Region.renew for this grant, which must have been given a name or a lease."""
        if self.name is None:
            raise InvalidArgument("only a grant that was made with a name or a lease can be renewed")
        self._region.renew(self.name, lease)

    def revoke(self) -> None:
        """Returns once no transfer under this grant can change another byte. The peer may be stopped or dead."""
        # Either call fails only if the grant is gone already.
        if self.name is None:
            lib.tuttiGrantRevoke(self._pointer)
        else:
            lib.tuttiRegionRevokeNamed(self._region._pointer, encoded(self.name, "grant's name"))

    def __enter__(self) -> "Grant":
        return self

    def __exit__(self, *_: object) -> None:
        self.revoke()


class Region:
    """Memory that an agent has registered."""

    def __init__(self, own: c_void_p, memory: list[Array], registered: set["Region"]) -> None:
        self._pointer, self._memory, self._registered = own, memory, registered
        self._writable = all(array.writable for array in memory)
        registered.add(self)
        check(lib.tuttiRegionHandle(own, text := text_buffer()))
        self.handle = Handle(text.value.decode())

    def grant(self, access: Access, blocks: Numbers, *, name: str | None = None, lease: float | None = None) -> Grant:
        """Opens some blocks, in all layers.

        With a name, such as a request's ID, a peer can make the grant's handle with Handle.named. Do not reuse names,
        because old handles would reach the new grant. With a lease, the grant expires after that many seconds unless it
        is renewed, and then there is an event.
        """
        own, listed = c_void_p(), sizes(blocks, "blocks")
        opened = access_code(access, self._memory), c_void_p(listed.buffer_info()[0]), c_size_t(len(listed))
        if name is None and lease is None:
            check(lib.tuttiRegionGrant(byref(own), text := text_buffer(), self._pointer, *opened))
            return Grant(self, own, Handle(text.value.decode()), None)
        name = uuid.uuid4().hex if name is None else name
        length = c_int64() if lease is None else _milliseconds(lease)
        check(lib.tuttiRegionGrantNamed(self._pointer, encoded(name, "grant's name"), *opened, length))
        return Grant(self, own, self.handle.named(name), name)

    def renew(self, grant: str, lease: float) -> None:
        """Gives the grant of a name a lease from now on. If it has ended, the error's reason is revoked."""
        check(lib.tuttiRegionRenewNamed(self._pointer, encoded(grant, "grant's name"), _milliseconds(lease)))

    def revoke(self, grant: str | None = None) -> None:
        """Ends the grant of a name, or else all access. It returns once those transfers cannot change another byte."""
        if grant is None:
            check(lib.tuttiRegionRevoke(self._pointer))
        else:
            check(lib.tuttiRegionRevokeNamed(self._pointer, encoded(grant, "grant's name")))

    def deregister(self) -> None:
        lib.tuttiRegionDeregister(self._pointer)  # It fails only if the region is gone already.
        self._registered.discard(self)
