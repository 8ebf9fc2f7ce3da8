"""Communicators of their own for snapshots, over which a payload is striped."""

import contextlib
from collections.abc import Mapping

from torch import Tensor

from ..._comm import Comm
from ..._ops import recv, send
from .messages import bytes_of

BETWEEN_HOSTS = 4
"""One core's speed limits a TCP connection. Over a single one, the copy of a shard can take longer than the step."""


class Channels:
    """Each has the ranks of the communicator that it was split from."""

    def __init__(self) -> None:
        self._comms: list[Comm] = []

    def split_from(self, comm: Comm, hosts: int) -> None:
        self._comms = []
        for _ in range(BETWEEN_HOSTS if hosts > 1 else 1):
            self._comms.append(comm.split(0, comm.rank))

    @property
    def first(self) -> Comm:
        return self._comms[0]

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Waits for every channel even if one fails, so that nothing writes a payload afterwards."""
        count = len(self._comms)
        with contextlib.ExitStack() as waits:
            for index, comm in enumerate(self._comms):
                request = comm.start(
                    *(send(bytes_of(each.tensor_split(count)[index]), peer) for peer, each in outgoing.items()),
                    *(recv(bytes_of(each.tensor_split(count)[index]), peer) for peer, each in incoming.items()),
                )
                waits.callback(request.wait)

    def abort(self) -> None:
        for each in self._comms:
            each.abort()
