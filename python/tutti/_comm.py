"""Communicators, and the functions that create them."""

from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p

from ._buffer import wait_for_stream
from ._errors import Error, InvalidArgument, PeerError
from ._library import IN_PROGRESS, SLICE_MS, Id, Operation, check, error_of, lib, number, on_device, time_limit
from ._ops import Op
from ._request import Request

_DONE = Request(c_void_p(), None)


class Comm:
    """One rank's end of a communicator. Any thread may use it. Timeouts are in seconds."""

    def __init__(self, handle: c_void_p) -> None:
        rank, size = c_int(), c_int()
        check(lib.ncclCommUserRank(handle, byref(rank)) or lib.ncclCommCount(handle, byref(size)))
        self._handle, self._closed = handle, False
        self.rank: int = rank.value
        self.size: int = size.value

    def do(self, *ops: Op, timeout: float | None = None) -> None:
        """Runs operations and waits for them. Collectives run in the order given, and messages run alongside them.

        After InvalidArgument, nothing has run. Any other error, or Ctrl-C, fails the communicator on every rank.
        """
        self._start(ops, timeout, SLICE_MS).wait()

    def start(self, *ops: Op, timeout: float | None = None) -> Request:
        """Starts the operations that do would run, and returns without waiting for them."""
        return self._start(ops, timeout, 0)

    def _start(self, ops: Sequence[Op], timeout: float | None, inline_ms: int) -> Request:
        """Starts operations, and lets this thread work on them for up to inline_ms before it returns."""
        for op in ops:
            for counts in op._counts:
                if len(counts) != self.size:
                    raise InvalidArgument(f"{len(counts)} counts for {self.size} ranks")
            if op._value.on_device:
                for buffer in op._buffers:
                    wait_for_stream(buffer.stream)
        values = byref(ops[0]._value) if len(ops) == 1 else (Operation * len(ops))(*(op._value for op in ops))
        handle = c_void_p()
        try:
            with time_limit(timeout):
                result = lib.tuttiStart(self._handle, values, len(ops), inline_ms, byref(handle))
        except BaseException:  # A signal handler raised it, perhaps after the operations had started.
            Request(handle, ops)._cancel_and_wait()
            raise
        if result == IN_PROGRESS:
            return Request(handle, ops, self._add_failed_rank)
        if result:
            error = error_of(result)
            self._add_failed_rank(error)
            raise error
        return _DONE

    def _add_failed_rank(self, error: Error) -> None:
        ranks, count = (c_int * self.size)(), c_int()
        if isinstance(error, PeerError) and not lib.tuttiCommFailedRanks(self._handle, ranks, byref(count)) and count:
            error.rank = ranks[0]

    def raise_if_failed(self) -> None:
        """Raises the communicator's error, if it has failed."""
        state = c_int()
        check(lib.ncclCommGetAsyncError(self._handle, byref(state)))
        if state:
            error = error_of(state.value)
            self._add_failed_rank(error)
            raise error

    def split(self, color: int, key: int = 0, *, timeout: float | None = None) -> "Comm":
        """Returns a communicator of the ranks that gave the same color, ordered by key and then by rank."""
        color, key = number(color, "color"), number(key, "key")
        return _create(lambda out: lib.ncclCommSplit(self._handle, color, key, out, None), timeout)

    def repair(self, *, timeout: float | None = None) -> "Comm":
        """Returns a communicator of the surviving ranks. Every survivor must call this."""
        return _create(lambda out: lib.tuttiCommRepair(self._handle, out, None), timeout)

    def close(self) -> None:
        """Leaves the communicator. Pending operations fail once they have made no progress for 0.5 s."""
        if not self._closed:
            self._closed = True
            check(lib.ncclCommDestroy(self._handle))

    def abort(self) -> None:
        """Closes the communicator at once, and raises nothing. Peers that still need this rank fail."""
        self._closed = True
        lib.ncclCommAbort(self._handle)  # It fails only if the communicator is closed already.

    def __enter__(self) -> "Comm":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()


def _create(call: Callable[[object], int], timeout: float | None) -> Comm:
    """Creates a communicator through a request, so that Ctrl-C can interrupt the wait."""
    handle, started = c_void_p(), c_void_p()
    with time_limit(timeout):
        try:
            lib.ncclGroupStart()
            check(call(byref(handle)))
        finally:
            lib.tuttiGroupEndAsync(byref(started))
            request = Request(started, None)
    try:
        request.wait()
        return Comm(handle)
    except BaseException:
        lib.ncclCommAbort(handle)
        raise


class _PrivateId(bytes):
    """An ID's bytes. Printing them shows only the first 8, which are not secret."""

    def __repr__(self) -> str:
        return f"tutti.ID({self[:8].hex()}...)"

    __str__ = __repr__


def new_id() -> bytes:
    """Returns an ID for one init. It holds a secret, and this process serves the ranks' rendezvous."""
    made = Id()
    check(lib.ncclGetUniqueId(byref(made)))
    return _PrivateId(made)


def init(id: bytes, size: int, rank: int, *, device: int | None = None, timeout: float | None = None) -> Comm:
    """Joins the communicator that an ID names. If device is a GPU's index, buffers may also be on that GPU."""
    if len(id) != 128:
        raise InvalidArgument("the ID is not one that new_id made")
    size, rank = number(size, "size"), number(rank, "rank")
    with on_device(device):
        return _create(lambda out: lib.ncclCommInitRank(out, size, Id.from_buffer_copy(id), rank), timeout)


def init_from_env(*, device: int | None = None, timeout: float | None = None) -> Comm:
    """Works like init, but takes the rank, the size and the rendezvous from the launcher's environment variables."""
    with on_device(device):
        return _create(lambda out: lib.tuttiCommInitFromEnv(out, None), timeout)
