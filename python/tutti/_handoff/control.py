"""A scheduler's agent, which serves the manifest, shakes hands, and carries claims and releases.

Only one thread may call it, and no call waits for another process.
"""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple

from .._errors import Error
from ..transfer import Agent
from .manifest import Manifest, Refused

_MANIFEST = "manifest"
_NAMES_IN_A_NOTE = 200  # They fit in the 16 KiB that a note may have.

Verb = Literal["claim", "release", "leave"]
"""To leave a grant is to release it while other requests may be about to claim it."""


class Message(NamedTuple):
    """A decode engine's claim or release of some grants, or the news that it is gone."""

    verb: Verb | Literal["gone"]
    peer: str
    grants: list[str]


class Control:
    def __init__(self, agent: Agent, own: Manifest) -> None:
        self._agent, self._engine = agent, own.engine
        self._from_itself: list[Message] = []
        agent.register(_MANIFEST, own.encode(), "read_only")
        self._handshakes: dict[str, dict[str, Future[Manifest]]] = {}  # By address, and then by engine.

    def handshake(self, address: str, engine: str) -> Future[Manifest]:
        """Returns the manifest of an engine. It is read once for each link, and a failure is not remembered."""
        known = self._handshakes.get(address, {}).get(engine)
        if known and not (known.done() and known.exception()):
            return known
        self._forget_failures()
        future = self._handshakes.setdefault(address, {})[engine] = Future[Manifest]()

        def shake() -> None:
            try:
                future.set_result(self._read_manifest(address, engine))
            except Exception as error:  # Whatever answers at the address, only its requests fail.
                future.set_exception(Refused(f"the handshake with the prefill engine failed: {error}"))

        threading.Thread(target=shake, name="tutti handshake", daemon=True).start()
        return future

    def _forget_failures(self) -> None:
        for address, futures in list(self._handshakes.items()):
            for engine, future in list(futures.items()):
                if future.done() and future.exception():
                    del futures[engine]
            if not futures:
                del self._handshakes[address]

    def _read_manifest(self, address: str, engine: str) -> Manifest:
        self._agent.start_link(address).wait()
        handle = self._agent.lookup(address, _MANIFEST)
        data = bytearray(handle.layout.block_size)
        region = self._agent.register(f"manifest {id(data)}", data)
        try:
            self._agent.pull(region, handle, [(0, 0, len(data))]).wait()
        finally:
            region.deregister()
        manifest = Manifest.decode(data)
        if manifest.engine != engine:
            raise Refused(f"the engine at {address} has restarted since it computed the prompt")
        return manifest

    def tell(self, address: str, engine: str, verb: Verb, grants: Sequence[str]) -> None:
        """Sends a message if it can. If that is lost, the grants' leases run out."""
        if engine == self._engine:
            self._from_itself.append(Message(verb, address, list(grants)))
            return

        def send(handshake: Future[Manifest]) -> None:
            if handshake.exception():
                return
            for first in range(0, len(grants), _NAMES_IN_A_NOTE):
                try:
                    self._agent.notify(address, json.dumps([verb, grants[first : first + _NAMES_IN_A_NOTE]]).encode())
                except Error:  # The agent has been closed.
                    return

        self.handshake(address, engine).add_done_callback(send)

    def messages(self) -> list[Message]:
        """Returns those that have come since the last call."""
        messages, self._from_itself = self._from_itself, []
        while event := self._agent.next_event(0):
            if event.kind == "notified":
                verb, grants = json.loads(event.note)
                messages.append(Message(verb, event.peer, grants))
            elif event.kind == "unlinked":
                self._handshakes.pop(event.peer, None)
                if event.reason in (None, "stale"):  # One that was only silent may still claim within the lease.
                    messages.append(Message("gone", event.peer, []))
        return messages
