"""Puts new communicators behind PyTorch's process groups, and defers their failures during a step."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..._comm import Comm
from ..._errors import Error, InvalidArgument, Timeout, Unrecoverable
from .. import _adapter
from .messages import is_failure
from .recovery import Status

log = logging.getLogger("tutti")

Key = tuple[tuple[int, ...], int]
"""A group's ranks, and how many earlier groups have the same ones."""

WATCH_SECONDS = 0.01
"""A failure that holds a CUDA stream, or that leaves another group's ranks waiting, is found within this time."""

_are_in_use = False


def check_may_add() -> None:
    if _are_in_use:
        raise InvalidArgument(
            "make all process groups before the Trainer, since a replacement could not make a later one"
        )


def backend_of(group: Any) -> Any:
    backends = {id(backend): backend for backend in map(group._get_backend, group._device_types)}
    if len(backends) != 1 or not isinstance(backend := backends.popitem()[1], _adapter.load().Backend):
        raise InvalidArgument(
            f'a Trainer can rebuild only process groups of the back end "tutti", '
            f'and one has "{dist.get_backend(group)}". '
            "TORCH_DISTRIBUTED_DEBUG=DETAIL is not supported either."
        )
    return backend


def await_founders(seconds: float) -> None:
    """Waits until every rank has reached its Trainer. Until then, only the default group can tell that one has died."""
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=min(seconds, 1e9))
    try:
        backend_of(dist.group.WORLD).barrier(options).wait()
    except Timeout as error:
        raise Timeout(f"not every rank has reached its Trainer within replacement_timeout: {error}") from None


def _backends() -> dict[Key, Any]:
    seen: Counter[tuple[int, ...]] = Counter()
    backends = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        ranks = tuple(dist.get_process_group_ranks(group))
        backends[ranks, seen[ranks]] = backend_of(group)
        seen[ranks] += 1
    return backends


class ProcessGroups:
    """The groups keep their objects, sizes and rank numbers, so meshes and models stay valid."""

    def __init__(self, timeout: float | None) -> None:
        global _are_in_use
        check_may_add()
        self._adapter = _adapter.load()
        self._timeouts = [(each, each.options._timeout) for each in _backends().values()]
        if timeout:
            for backend, _ in self._timeouts:
                backend._set_default_timeout(timedelta(seconds=min(timeout, 1e9)))
        self._attached: list[Any] = []
        self._lock = threading.Lock()  # The watch holds it while it uses the back ends.
        self._is_deferring, self._is_closed = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, name="tutti process groups", daemon=True).start()
        _are_in_use = True

    def keys(self) -> list[Key]:
        return list(_backends())

    def rebuild(self, comm: Comm, statuses: Sequence[Status]) -> None:
        """Makes each group's communicator by a split of comm, so that it inherits the short silence limit."""
        backends, rank = _backends(), statuses[comm.rank].rank
        members = Counter(key for status in statuses for key in status.groups)
        self._attached = []
        for keys in _disjoint_sets(sorted(key for key, count in members.items() if count == len(key[0]))):
            own = next((key for key in keys if rank in key[0]), None)
            if own is None:
                comm.split(len(keys)).close()
                continue
            child = comm.split(keys.index(own), backends[own].rank())
            self._adapter.attach(backends[own], child._handle.value)
            self._attached.append(backends[own])

    @contextlib.contextmanager
    def deferring_failures(self) -> Iterator[None]:
        """Raises the first failure of any group at the end, once all calls have ended. It outranks other exceptions."""
        self._adapter.begin_deferral()
        self._is_deferring.set()
        try:
            yield
            for backend in self._attached:
                self._adapter.await_pending(backend)
        except Unrecoverable:
            raise
        except Exception as error:
            if self.has_failed() and not is_failure(error):
                log.warning("tutti: ignoring %r, which a failed collective's arbitrary result may have caused", error)
            self.raise_failure()
            raise
        else:
            self.raise_failure()
        finally:
            with self._lock:
                self._is_deferring.clear()
            self._adapter.end_deferral()

    def raise_failure(self) -> None:
        self._adapter.raise_deferred_failure()

    def has_failed(self) -> bool:
        try:
            self.raise_failure()
        except Error:
            return True
        return False

    def revoke(self) -> None:
        """Fails the groups on every rank, so that none waits for this one."""
        for backend in self._attached:
            self._adapter.revoke(backend, "tutti: the Trainer has given up the process group")

    def close(self) -> None:
        global _are_in_use
        for backend, timeout in self._timeouts:
            backend._set_default_timeout(timeout)
        self._timeouts, self._attached, _are_in_use = [], [], False
        self._is_closed.set()
        self._is_deferring.set()

    def _watch(self) -> None:
        while self._is_deferring.wait() and not self._is_closed.wait(WATCH_SECONDS):
            with self._lock:
                if self._is_deferring.is_set():
                    self._adapter.spread_failure(self._attached)


def _disjoint_sets(keys: list[Key]) -> list[list[Key]]:
    """One split can make all groups that share no rank, such as those of one dimension of a mesh."""
    sets: list[tuple[list[Key], set[int]]] = []
    for key in keys:
        found = next((each for each in sets if each[1].isdisjoint(key[0])), None)
        if found is None:
            sets.append(found := ([], set()))
        found[0].append(key)
        found[1].update(key[0])
    return [each for each, _ in sets]
