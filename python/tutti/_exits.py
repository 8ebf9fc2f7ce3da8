"""Distinguishes a program that finished from one that was interrupted, so that an elastic job ends or suspends."""

import functools
import inspect
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

_last_exit: SystemExit | None = None


def is_success(error: BaseException | None) -> bool:
    """Reports whether a program has finished its work, given the exception that ends it or None."""
    if isinstance(error, SystemExit):
        return not error.code and not _is_from_signal_handler(error)
    return error is None or isinstance(error, StopIteration)


def _is_from_signal_handler(error: BaseException) -> bool:
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [_code_of(handler) for handler in handlers if callable(handler)]
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    if isinstance(handler, functools.partial):
        return _code_of(handler.func)
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)


@functools.cache
def watch_exits() -> None:
    """Wraps sys.exit to record the exit status, which Python does not pass to atexit handlers."""
    original = sys.exit

    @functools.wraps(original)
    def watched(status: Any = None, /) -> NoReturn:
        global _last_exit
        try:
            original(status)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _last_exit = error
            raise

    sys.exit = watched


def cause_of_exit() -> BaseException | None:
    """Returns the exception that has ended the program, if any. Call it from an atexit handler."""
    return getattr(sys, "last_value", None) or _last_exit
