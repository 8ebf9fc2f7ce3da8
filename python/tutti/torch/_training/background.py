"""A thread that runs functions in turn."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    """Unlike a ThreadPoolExecutor, it still takes work while the program's exit handlers run."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._queue.put((function, future))
        return future

    def close(self) -> None:
        """Waits for the functions that have been submitted."""
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while work := self._queue.get():
            function, future = work
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            del work, function, future  # They may hold a copy of the whole state.
