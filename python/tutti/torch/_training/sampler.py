"""The global batches of a job, and each worker's part of them."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._errors import InvalidArgument


class Place(NamedTuple):
    """Says which samples a worker takes in a step, and in how many micro-batches."""

    step: int
    rank: int
    size: int
    micro_batches: int


class Sampler:
    """Cuts the samples into global batches, with a new shuffle for each epoch. A batch may span two epochs.

    It can also be the batch_sampler of a DataLoader that is given to a Trainer.
    """

    def __init__(self, samples: int, batch_size: int, *, shuffle: bool = True, seed: int = 0) -> None:
        if samples < 1 or batch_size < 1:
            raise InvalidArgument(f"{samples} samples in batches of {batch_size}")
        self.samples, self.batch_size, self.shuffle, self.seed = samples, batch_size, shuffle, seed
        self._start = Place(0, 0, 1, 1)

    def share(self, step: int, rank: int = 0, size: int = 1) -> Tensor:
        """Returns a rank's part of a step's batch, as indices. The whole batch is the same for any number of ranks."""
        start, end = (step * self.batch_size + each * self.batch_size // size for each in (rank, rank + 1))
        parts = [torch.empty(0, dtype=torch.int64, device="cpu")]
        while start < end:
            epoch, at = divmod(start, self.samples)
            parts.append(
                _order(self.samples, hash((self.seed, epoch)) if self.shuffle else None)[at : at + end - start]
            )
            start += len(parts[-1])
        return torch.cat(parts)

    def __iter__(self) -> Iterator[list[int]]:
        """Yields batches without end: those of the Trainer's worker from its next step on, or else the global ones."""
        start = self._start
        places = (start._replace(step=step) for step in itertools.count(start.step))
        return (part.tolist() for place in places for part in self._micro_batches(place))

    def _micro_batches(self, place: Place) -> list[Tensor]:
        """It leaves out those that are empty."""
        parts = self.share(place.step, place.rank, place.size).tensor_split(place.micro_batches)
        return [part for part in parts if len(part)]

    def _settings(self) -> dict[str, int]:
        return {name: int(getattr(self, name)) for name in ("samples", "batch_size", "shuffle", "seed")}


@functools.lru_cache(maxsize=2)
def _order(samples: int, seed: int | None) -> Tensor:
    if seed is None:
        return torch.arange(samples, device="cpu")
    return torch.randperm(samples, generator=torch.Generator().manual_seed(seed), device="cpu")
