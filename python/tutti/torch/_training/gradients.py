"""The backward passes of one step, weighted so that the gradients are those of the global batch's mean loss."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._comm import Comm
from ..._errors import InvalidArgument
from ..._ops import broadcast
from .batches import Batches
from .messages import all_reduce_tensor
from .reducers import PlainReducer, Reducer
from .sampler import Place
from .staging import Staging
from .state import State

LossOf = Callable[[Any], Any]
Number = Tensor | float


class Gradients:
    """One attempt at a step. Each micro-batch has a weight, which is its number of samples unless loss_of gives one.

    A micro-batch's loss is multiplied by weight / unit before its backward pass, and the gradients are scaled to the
    total weight at the end. The unit keeps that factor near 1 / micro_batches, which suits 16-bit gradients.
    """

    def __init__(self, state: State, batches: Batches, reducer: Reducer, place: Place) -> None:
        self._model, self._batches, self._reducer, self._place = state.model, batches, reducer, place
        self._parameters = state.parameters()
        self._unit: Number = 1.0
        self._sums = torch.zeros(2, dtype=torch.float64, device=self._model.device)  # of weight × loss, and of weight
        self._summing: Any = None  # the all_reduce of those, which runs beside the last backward pass
        self._is_weighted = False
        self._next_buffers: list[Tensor] = []
        self._is_ready: torch.cuda.Event | None = None

    def compute(self, loss_of: LossOf, comm: Comm) -> None:
        """Leaves the global batch's gradients in the model, and changes nothing else of it."""
        for parameter in self._parameters:
            parameter.grad = None
        self._model.begin_step()
        self._reducer.begin()
        before = [buffer.clone() for buffer in self._model.buffers()]
        try:
            for index, (batch, samples) in enumerate(self._batches.load(self._place)):
                is_last = index == self._place.micro_batches - 1
                with contextlib.nullcontext() if is_last else self._model.accumulating():
                    self._backward(loss_of, batch, samples, index)
            self._next_buffers = [buffer.clone() for buffer in self._model.buffers()]
        finally:  # A forward pass changes running statistics, and this step might not commit.
            _copy(self._model.buffers(), before)
        if self._model.uses_process_groups:
            self._finish_reduced()
        else:
            self._reduce(comm)

    def update_buffers(self) -> None:
        _copy(self._model.buffers(), self._next_buffers)

    def loss(self) -> float:
        """Returns the global batch's mean loss. It waits for the backward pass, and not for later work on the GPU."""
        if self._is_ready:
            self._is_ready.synchronize()
        total, weight = self._sums.tolist()
        return float(total / weight) if weight else 0.0

    def _backward(self, loss_of: LossOf, batch: Any, samples: int, index: int) -> None:
        place = self._place
        by_samples = samples / self._unit_of_samples()
        with _scaling_backward(by_samples) as calls:
            result = loss_of(batch)
        loss, weight = self._checked(result, bool(calls))
        if index == 0:
            self._is_weighted = weight is not None
            self._unit = self._unit_of_samples() if weight is None else self._unit_of_weights(weight)
        if self._is_weighted != (weight is not None):
            raise InvalidArgument("loss_of must return a weight for every micro-batch, or for none")
        if weight is not None and calls:
            raise InvalidArgument(
                "loss_of has called backward before it gave its weight: "
                "leave that to the Trainer, and set micro_batch_size"
            )
        weight = samples if weight is None else weight
        self._add_to_sums(loss.detach(), weight)
        if self._model.uses_process_groups and index == place.micro_batches - 1:
            self._summing = dist.all_reduce(self._sums, async_op=True)
        # The mean of nothing is NaN. Ranks that reduce during the backward pass cannot leave that pass out.
        if loss.requires_grad and (self._model.uses_process_groups or weight):
            torch.autograd.backward(loss * (weight / self._unit))

    def _add_to_sums(self, loss: Tensor, weight: Number) -> None:
        weight = weight if isinstance(weight, Tensor) else torch.full_like(self._sums[0], weight)
        self._sums += torch.stack([torch.where(weight > 0, weight * loss.to(weight.device), 0), weight])

    def _checked(self, result: Any, has_called_backward: bool) -> tuple[Tensor, Number | None]:
        loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if has_called_backward and isinstance(loss, float):
            loss = torch.tensor(loss)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InvalidArgument(f"loss_of must return a mean loss, or that and its weight, and has returned {found}")
        if not loss.requires_grad and not has_called_backward:
            raise InvalidArgument("the loss that loss_of has returned does not require gradients")
        if isinstance(weight, Tensor) and weight.is_cuda and weight.numel() == 1:  # Reading it would stall the host.
            return loss.reshape(()), weight.detach().reshape(()).to(self._sums)
        if weight is not None and not 0 <= float(weight) < float("inf"):
            raise InvalidArgument(f"loss_of has returned the weight {weight}")
        return loss.reshape(()), None if weight is None else float(weight)

    def _unit_of_samples(self) -> float:
        return self._batches.sampler.batch_size / self._place.size

    def _unit_of_weights(self, first: Number) -> Number:
        """Ranks that reduce during the backward pass need a common unit."""
        if not self._model.uses_process_groups:
            return (float(first) or 1.0) * self._place.micro_batches
        mean = first.clone() if isinstance(first, Tensor) else torch.full_like(self._sums[0], first)
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        return torch.where(mean > 0, mean, 1) * self._place.micro_batches

    def _finish_reduced(self) -> None:
        """DDP and FSDP2 have averaged the gradients over the ranks. The buffers come from rank 0, as in DDP."""
        self._summing.wait()
        if self._is_weighted and self._place.micro_batches > 1:
            total = self._sums[1]
            self._scale(torch.where(total > 0, self._unit * self._place.size / total, 0))
        if self._next_buffers:
            assert dist.group.WORLD
            dist._broadcast_coalesced(dist.group.WORLD, self._next_buffers, 64 << 20, 0)
        if self._sums.is_cuda:
            self._sums = self._sums.to("cpu", non_blocking=True)
            self._is_ready = torch.cuda.Event()
            self._is_ready.record(torch.cuda.current_stream(self._model.device))

    def _reduce(self, comm: Comm) -> None:
        """Sums a plain model's gradients. The buffers come from the last rank, whose share is never empty."""
        assert isinstance(self._reducer, PlainReducer)
        has_gradient = [each.grad is not None for each in self._parameters]
        totals = torch.tensor([*self._sums.tolist(), *has_gradient], dtype=torch.float64, device="cpu")
        all_reduce_tensor(comm, totals)
        self._sums, users = totals[:2], totals[2:].tolist()
        used = [each for each, count in zip(self._parameters, users, strict=True) if count]
        self._reducer.sum(comm, used, float(self._unit) / (float(self._sums[1]) or 1.0))
        staging = Staging()
        ops = [broadcast(each := staging.buffer_of(buffer), each, root=comm.size - 1) for buffer in self._next_buffers]
        if self._model.device.type == "cuda":
            torch.cuda.current_stream(self._model.device).synchronize()
        comm.do(*ops)
        staging.finish()

    def _scale(self, factor: Tensor) -> None:
        if gradients := self._local_gradients():
            torch._foreach_mul_(gradients, factor)

    def _local_gradients(self) -> list[Tensor]:
        return [self._model.local_part(each.grad)[0] for each in self._parameters if each.grad is not None]


@contextlib.contextmanager
def _scaling_backward(factor: float) -> Iterator[list[None]]:
    """Multiplies the gradients of each backward pass that loss_of itself starts. The list has an item for each.

    DDP and FSDP2 reduce gradients as they are computed, so no later scaling could give each rank its own factor.
    """
    original, calls = torch.autograd.backward, list[None]()

    @functools.wraps(original)
    def backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **options: Any) -> None:
        if torch._C._current_graph_task_id() == -1:  # Reentrant checkpointing calls this within a pass.
            calls.append(None)
            tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
            given = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors or [None] * len(tensors)
            grad_tensors = [_scaled(tensor, gradient, factor) for tensor, gradient in zip(tensors, given, strict=True)]
        original(tensors, grad_tensors, *arguments, **options)

    torch.autograd.backward = backward
    try:
        yield calls
    finally:
        torch.autograd.backward = original


def _scaled(tensor: Tensor, gradient: Tensor | None, factor: float) -> Tensor | None:
    if gradient is not None:
        return gradient * factor
    return torch.full_like(tensor, factor) if tensor.numel() == 1 else None  # PyTorch refuses the other case.


@torch.no_grad()
def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)
