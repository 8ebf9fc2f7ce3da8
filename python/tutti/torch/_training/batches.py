"""Loads a worker's micro-batches, as indices or through a DataLoader."""

import contextlib
import ctypes
import functools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._errors import InvalidArgument
from .sampler import Place, Sampler

PR_SET_PDEATHSIG = 1


class Batches:
    """A DataLoader prefetches the following steps. It starts afresh when a step is redone or the workers change."""

    def __init__(self, source: Sampler | DataLoader[Any], micro_batch_size: int | None) -> None:
        self._loader = source if isinstance(source, DataLoader) else None
        sampler = self._loader.batch_sampler if self._loader is not None else source
        if not isinstance(sampler, Sampler):
            raise InvalidArgument(
                "a Trainer takes a tutti.torch.Sampler, or a DataLoader with one as its batch_sampler"
            )
        if self._loader is not None and not self._loader.in_order:
            raise InvalidArgument("a Trainer's DataLoader must have in_order=True")
        if micro_batch_size is not None and micro_batch_size < 1:
            raise InvalidArgument(f"the micro_batch_size is {micro_batch_size}")
        self.sampler, self._micro_batch_size = sampler, micro_batch_size
        self._iterator: Iterator[Any] | None = None
        self._next: Place | None = None  # where the iterator stands

    def place(self, step: int, rank: int, size: int) -> Place:
        """All workers have the same number of micro-batches, so that they call the same collectives."""
        largest_share = math.ceil(self.sampler.batch_size / size)
        return Place(step, rank, size, math.ceil(largest_share / (self._micro_batch_size or largest_share)))

    def check_none_is_empty(self, size: int) -> None:
        if self.sampler.batch_size // size < self.place(0, 0, size).micro_batches:
            raise InvalidArgument(
                f"every rank of a DDP or FSDP2 model needs a sample in each micro-batch, but batches of "
                f"{self.sampler.batch_size} leave some of {size} ranks without one: use a multiple of {size}"
            )

    def load(self, place: Place) -> Iterator[tuple[Any, int]]:
        """Yields each micro-batch, and the number of samples in it."""
        parts = self.sampler._micro_batches(place)
        if self._loader is None:
            yield from ((part, len(part)) for part in parts)
            return
        if parts and place != self._next:
            self.close()
            self.sampler._start = place
            with _preparing_workers(self._loader):
                self._iterator = iter(self._loader)
        self._next = None
        for part in parts:
            assert self._iterator is not None
            yield next(self._iterator), len(part)
        self._next = place._replace(step=place.step + 1)

    def close(self) -> None:
        """Ends the DataLoader's workers, unless they are persistent."""
        self._iterator = self._next = None


@contextlib.contextmanager
def _preparing_workers(loader: DataLoader[Any]) -> Iterator[None]:
    """Has new workers run _init_worker. The seed that the loader draws must not change the step's random numbers."""
    given = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_init_worker, os.getpid(), given)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        loader.worker_init_fn = given


def _init_worker(trainer: int, given: Callable[[int], None] | None, number: int) -> None:
    """Makes a worker end with its Trainer's process, and not before.

    An orphan would keep a dead rank's GPU memory for some seconds. And if a SIGTERM to the whole job ended the worker,
    PyTorch would raise that before the Trainer had written its checkpoint.
    """
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def end_when_the_trainer_says_so() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    threading.Thread(target=end_when_the_trainer_says_so, daemon=True).start()
    if given:
        given(number)
