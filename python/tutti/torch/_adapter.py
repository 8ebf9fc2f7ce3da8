"""Loads the C++ adapter, and ties its groups to the life of the interpreter."""

import atexit
import functools
import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import _older_torch
from .._library import lib
from ._build import find_or_build


@functools.cache
def load() -> Any:
    loader = importlib.machinery.ExtensionFileLoader("tutti.torch.adapter", str(find_or_build()))
    adapter = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(adapter)
    adapter.use_library(lib._handle)
    _older_torch.record_calls_of(adapter)
    return adapter


@functools.cache
def attach(process: int) -> None:
    """Installs the handlers for exit and Ctrl-C. Each new group calls this, and the cache runs it once per process."""
    atexit.register(id, _AfterExitHandlers(process))
    _on_ctrl_c(load().cancel_pending_futures)


class _AfterExitHandlers:
    """Ends the groups after the last of the program's exit handlers, any of which may still use them.

    atexit keeps the arguments of its handlers until it has called them all, and the interpreter is still whole then.
    """

    def __init__(self, process: int) -> None:
        self._process = process

    def __del__(self) -> None:
        if os.getpid() == self._process:
            # After an uncaught exception the other ranks may never join the pending work, so it is aborted.
            load().end_groups(getattr(sys, "last_value", None) is None)


def _on_ctrl_c(action: Callable[[], None]) -> None:
    """Runs action on another thread, because the main thread runs no signal handler while DDP waits in C++."""
    if threading.current_thread() is not threading.main_thread():
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    taken = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    if taken != -1:
        signal.set_wakeup_fd(taken)
        os.close(reading)
        os.close(writing)
        return

    def listen() -> None:
        while numbers := os.read(reading, 4096):
            if signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                action()

    threading.Thread(target=listen, name="tutti", daemon=True).start()
