"""The C library, as tutti.h declares it. ctypes releases the GIL for each call."""

import array
import contextlib
import ctypes
import math
import operator
import re
import threading
from collections.abc import Iterator
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, InvalidArgument, JobOver, PeerError, Timeout

PROGRAMS = Path(__file__).with_name("lib")

IN_PROGRESS = 7
_NO_DEVICE, _CURRENT_DEVICE = -1, -2
SLICE_MS = 50
"""The longest that one wait stays in C. Python's signal handlers can run only between such waits."""


# A process can have only one Go runtime, so a preloaded libtutti is used in place of the package's own.
lib = ctypes.CDLL(None if hasattr(ctypes.CDLL(None), "tuttiStart") else str(PROGRAMS / "libtutti.so"))


class Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Side(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_size_t), ("counts", c_void_p), ("offsets", c_void_p))


class Operation(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("kind", "datatype", "op", "rank", "tag", "on_device")),
        ("factor", c_double),
        ("dst", Side),
        ("src", Side),
    )


class Task(ctypes.Structure):
    _fields_ = (("kind", c_int), ("steps", c_uint64), ("comm", c_void_p), ("data", c_void_p), ("size", c_size_t))


# Handles are c_void_p objects, so only functions with numbers wider than an int need their types declared.
lib.tuttiGetLastError.restype = c_char_p
lib.tuttiSetTimeout.argtypes = (c_int64,)
lib.tuttiStart.argtypes = (c_void_p, c_void_p, c_size_t, c_int64, c_void_p)
lib.tuttiRequestWait.argtypes = (c_void_p, c_int64)
lib.tuttiElasticNext.argtypes = lib.tuttiAgentNextEvent.argtypes = (c_void_p, c_void_p, c_int64)

_CLASSES: dict[int, type[Error]] = {4: InvalidArgument, 6: PeerError, 8: Timeout}
_REASONS = (
    None,
    "unknown_region",
    "out_of_bounds",
    "read_only",
    "revoked",
    "stale",
    "backlog",
    "not_linked",
    "cancelled",
    "job_over",
    "superseded",
)


def reason_name(code: int) -> str | None:
    return _REASONS[code & 0xFF]


def new_error(result: int, message: str, rank: int | None) -> Error:
    """Returns the exception for an error that the C++ adapter for PyTorch reports."""
    error = _CLASSES.get(result, Error)(message)
    if isinstance(error, PeerError):
        error.rank = rank
    return error


def error_of(result: int) -> Error:
    """Returns the exception for this thread's last call of the library, which returned result."""
    # The library's text begins with the C function's name, which means nothing to a Python caller.
    message = re.sub(r"^\w+: ", "", lib.tuttiGetLastError().decode(errors="replace"))
    reason = lib.tuttiGetLastReason()
    kind = JobOver if reason_name(reason) == "job_over" else _CLASSES.get(result, Error)
    error = kind(message)
    error.reason, error.unconfirmed = reason_name(reason), reason > 0xFF
    return error


def check(result: int) -> None:
    if result:
        raise error_of(result)


# The library keeps a deadline and a device for each thread. The two functions below reset them after each call,
# because with a preloaded library they would also apply to PyTorch's NCCL back end.


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    if seconds is not None and not seconds > 0:
        raise InvalidArgument(f"a timeout of {seconds} s")
    lib.tuttiSetTimeout(0 if seconds is None else math.ceil(min(seconds, 1e12) * 1000))
    try:
        yield
    finally:
        lib.tuttiSetTimeout(0)


@contextlib.contextmanager
def on_device(device: int | None) -> Iterator[None]:
    check(lib.tuttiSetDevice(_NO_DEVICE if device is None else number(device, "device")))
    try:
        yield
    finally:
        lib.tuttiSetDevice(_CURRENT_DEVICE)


def number(value: int, what: str, limit: int = 1 << 31) -> int:
    """Returns value as an int, and refuses a value out of range, which ctypes would silently truncate."""
    try:
        whole = operator.index(value)  # A tensor or a NumPy integer might not be able to hold the limit.
    except TypeError:
        raise InvalidArgument(f"the {what} is {value!r}, which is no integer") from None
    if not 0 <= whole < limit:
        raise InvalidArgument(f"the {what} is {whole}")
    return whole


def sizes(values: Any, what: str) -> "array.array[int]":
    """Copies a sequence, an array or a tensor of integers to an array of size_t, without a loop in Python."""
    try:
        if not isinstance(values, list):
            values = list(values.tolist() if hasattr(values, "tolist") else values)
        if values and isinstance(values[0], bool):
            raise TypeError("they are a mask")
        return array.array("Q", values)
    except (TypeError, OverflowError) as error:
        raise InvalidArgument(f"the {what} must be a flat list of integers that are not negative: {error}") from None


def interruptibly(timeout: float | None, function: Any, *arguments: Any) -> None:
    """Runs a blocking call on another thread, so that Ctrl-C can end the wait. The call itself then runs on."""
    errors: list[Exception] = []

    def call() -> None:
        try:
            with time_limit(timeout):
                check(function(*arguments))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(SLICE_MS / 1000)
    if errors:
        raise errors[0]
