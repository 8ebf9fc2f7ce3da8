"""Data-parallel training on an elastic group."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._comm import Comm
from .._errors import InvalidArgument
from .._ops import all_reduce, broadcast
from ..elastic import Change, Group
from ._staging import Staging


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Sampler:
    """Cuts the samples into global batches, with a new shuffle for each epoch. A batch may span two epochs."""

    def __init__(self, samples: int, batch_size: int, *, shuffle: bool = True, seed: int = 0) -> None:
        if samples < 1 or batch_size < 1:
            raise InvalidArgument(f"{samples} samples in batches of {batch_size}")
        self.samples, self.batch_size, self.shuffle, self.seed = samples, batch_size, shuffle, seed

    def share(self, step: int, rank: int = 0, size: int = 1) -> Tensor:
        """Returns a rank's part of a step's batch, as indices. The whole batch is the same for any number of ranks."""
        start, end = (step * self.batch_size + each * self.batch_size // size for each in (rank, rank + 1))
        parts = [torch.empty(0, dtype=torch.int64)]
        while start < end:
            epoch, at = divmod(start, self.samples)
            parts.append(
                _order(self.samples, hash((self.seed, epoch)) if self.shuffle else None)[at : at + end - start]
            )
            start += len(parts[-1])
        return torch.cat(parts)


@functools.lru_cache(maxsize=2)
def _order(samples: int, seed: int | None) -> Tensor:
    return (
        torch.arange(samples)
        if seed is None
        else torch.randperm(samples, generator=torch.Generator().manual_seed(seed))
    )


class Trainer:
    """Data-parallel training that continues while workers die, join and leave.

    The constructor returns once this worker has the group's state. That is the state of the model, of the optimizer,
    and of everything in also, such as a scheduler. The other options are those of tutti.elastic.Group.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sampler: Sampler,
        *,
        also: Sequence[Stateful] = (),
        min_size: int = 1,
        max_size: int | None = None,
        name: str = "",
        on_change: Callable[[Change], object] | None = None,
        timeout: float | None = None,
    ) -> None:
        devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
        if len(devices) != 1:
            raise InvalidArgument(f"the model must be on one device, and is on {devices or 'none'}")
        self._model, self._optimizer, self._sampler, self._device = model, optimizer, sampler, devices.pop()
        self._stateful: list[Stateful] = [model, optimizer, *also]
        self._timeout, self._saved_names = timeout, set(model.state_dict())
        self._group = Group(
            self._save,
            self._load,
            min_size=min_size,
            max_size=max_size,
            name=name,
            on_change=on_change,
            timeout=timeout,
            device=self._device.index if self._device.type == "cuda" else None,
        )

    @property
    def steps(self) -> int:
        """The number of steps that the group has committed."""
        return self._group.steps

    def step(self, loss_of: Callable[[Tensor], Tensor], apply: Callable[[], object] | None = None) -> float:
        """Trains on the next global batch, and returns its mean loss.

        loss_of returns the mean loss of some samples, given their indices. It runs again if a worker dies.
        apply runs once, with the whole batch's gradients in place. The default is the optimizer's step.
        """
        buffers: list[Tensor] = []

        def commit() -> None:
            _copy(self._buffers(), buffers)
            (apply or self._optimizer.step)()

        return self._group.step(lambda comm: self._compute(comm, loss_of, buffers), commit)

    def _compute(self, comm: Comm, loss_of: Callable[[Tensor], Tensor], buffers: list[Tensor]) -> float:
        """Leaves the summed gradients in the model, and the next values of the model's buffers in the list buffers."""
        indices = self._sampler.share(self.steps, comm.rank, comm.size)
        loss, before = 0.0, [buffer.clone() for buffer in self._buffers()]
        for parameter in (parameters := self._parameters()):
            parameter.grad = None
        try:
            if len(indices):
                weighted = loss_of(indices) * (len(indices) / self._sampler.batch_size)
                torch.autograd.backward(weighted)
                loss = weighted.item()
            buffers[:] = [buffer.clone() for buffer in self._buffers()]
        finally:  # A forward pass changes running statistics, and this step might not commit.
            _copy(self._buffers(), before)

        totals = torch.tensor(
            [loss, *(each.grad is not None for each in parameters)], dtype=torch.float64, device="cpu"
        )
        comm.do(all_reduce(summed := Staging().buffer_of(totals), summed), timeout=self._timeout)
        loss, *users = totals.tolist()

        staging, ops = Staging(), []
        for parameter in (each for each, count in zip(parameters, users, strict=True) if count):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            ops.append(all_reduce(summed := staging.buffer_of(parameter.grad), summed))
        # The buffers come from the last rank, whose share of the batch is never empty.
        ops += [broadcast(each := staging.buffer_of(buffer), each, root=comm.size - 1) for buffer in buffers]
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        comm.do(*ops, timeout=self._timeout)
        staging.finish()
        return float(loss)

    def _parameters(self) -> list[Tensor]:
        optimizers = [each for each in self._stateful if isinstance(each, torch.optim.Optimizer)]
        optimized = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
        return [each for each in dict.fromkeys([*self._model.parameters(), *optimized]) if each.requires_grad]

    def _buffers(self) -> list[Tensor]:
        """Returns the model's persistent buffers. The others are caches, and are not part of the state."""
        return [buffer for name, buffer in self._model.named_buffers() if name in self._saved_names]

    def _save(self) -> memoryview:
        torch.save([each.state_dict() for each in self._stateful], file := io.BytesIO())
        return file.getbuffer()

    def _load(self, state: bytes) -> None:
        for each, its_state in zip(
            self._stateful, torch.load(io.BytesIO(state), map_location="cpu", weights_only=False), strict=True
        ):
            each.load_state_dict(its_state)

    def close(self) -> None:
        """Leaves the group, which goes on without this worker. The last one hands the state to a waiting spare."""
        self._group.close()

    def suspend(self) -> None:
        """Leaves the group before the job is done, as on preemption. The job may be started again."""
        self._group.suspend()

    def finish(self) -> None:
        """Leaves the group and declares the job over. Spares get JobOver in place of the state."""
        self._group.finish()

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *raised: object) -> None:
        self._group.__exit__(*raised)


@torch.no_grad()
def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
