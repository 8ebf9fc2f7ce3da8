"""How a step's gradients travel: in shareable memory on the CPU, and quantised if the script asks for that."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._comm import Comm
from ..._errors import Error, InvalidArgument
from ..._ops import QUANTIZABLE, Op, all_reduce, check_bits
from ..._shareable import alloc
from .. import _adapter
from .._quantization import op_for, start_average
from .._residuals import Residuals
from . import fsdp_collectives
from .models import DDPModel, ShardedModel
from .staging import Staging, check_supported
from .state import State

log = logging.getLogger("tutti")


def reducer_of(state: State, bits: int | None, error_feedback: bool) -> "Reducer":
    """Returns the Reducer of the right kind, or refuses the options. It leaves the model as it is."""
    if isinstance(state.model, ShardedModel):
        return ShardedReducer(state, state.model, bits, error_feedback)
    if isinstance(state.model, DDPModel):
        return DDPReducer(state, state.model, bits, error_feedback)
    return PlainReducer(state, bits, error_feedback)


class Reducer:
    """What all kinds of model have in common, which is the life of the residuals.

    An attempt at a step changes them in place. They reach the next attempt only if this one commits and its gradients
    are applied, and are otherwise dropped. So no rounding error counts twice, and no second copy is needed.
    """

    def __init__(self, state: State, bits: int | None, error_feedback: bool) -> None:
        self.bits = None if bits is None else check_bits(bits)
        self.residuals = Residuals() if self.bits and error_feedback else None
        self._scalers = [each for each in state.also if isinstance(each, torch.amp.GradScaler)]
        self._scales: list[float] = []
        self._is_committed = False
        for parameter in state.parameters() if self.bits else ():
            if str(parameter.dtype).removeprefix("torch.") not in QUANTIZABLE:
                name = state.model.names.get(id(parameter), "one of the optimizer's parameters")
                raise InvalidArgument(f"quantized takes float32, bfloat16 or float16, and {name} is {parameter.dtype}")

    @property
    def options(self) -> str:
        """What all workers must share, as the script would give it."""
        return f"quantized={self.bits}" + (", error_feedback=False" if self.bits and not self.residuals else "")

    def attach(self) -> None:
        """Makes the model's wrapper reduce in this way."""

    def close(self) -> None:
        """Makes the wrapper's reductions exact again, and frees the buffers."""
        self.drop_residuals()

    def begin(self) -> None:
        """Begins an attempt at a step. The residuals are in the units of the loss's scale, so they end with that."""
        if self.residuals:
            scales = [each.get_scale() for each in self._scalers]
            if not self._is_committed or scales != self._scales:
                self.residuals.drop()
            self._is_committed, self._scales = False, scales

    def commit(self) -> None:
        self._is_committed = True

    def drop_residuals(self) -> None:
        """Is for a worker whose state may now come from other gradients than those that it has reduced."""
        if self.residuals:
            self.residuals.drop()


class PlainReducer(Reducer):
    """Packs the gradients of each type into one bucket, sums that, and copies them back.

    The script never sees a bucket. On the CPU it is shareable, so a forked child would share it, and it is reused.
    """

    def __init__(self, state: State, bits: int | None, error_feedback: bool) -> None:
        super().__init__(state, bits, error_feedback)
        self._memory: dict[torch.dtype, memoryview] = {}

    def close(self) -> None:
        super().close()
        self._memory.clear()

    @torch.no_grad()
    def sum(self, comm: Comm, parameters: Sequence[Tensor], factor: float) -> None:
        """Replaces each gradient with the sum over the workers of factor × gradient. A missing one counts as zero."""
        groups: dict[tuple[torch.device, torch.dtype], list[Any]] = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            check_supported(parameter.grad)
            groups[parameter.device, parameter.grad.dtype].append(parameter)
        staging, ops, packed = Staging(), list[Op](), list[tuple[Tensor, Tensor]]()
        for (device, _), group in groups.items():
            gradients = [each.grad for each in group]
            if device.type == "cuda" and not self.bits:  # A bucket would only take more of the GPU's memory.
                torch._foreach_mul_(gradients, factor)
                ops += [all_reduce(each, each) for each in map(staging.buffer_of, gradients)]
            else:
                bucket, views = self._pack(gradients, factor)
                ops.append(self._op(bucket, group, comm.size))
                packed += zip(gradients, views, strict=True)
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        comm.do(*ops)
        staging.finish()
        for gradient, view in packed:
            gradient.copy_(view)

    def _pack(self, gradients: list[Tensor], factor: float) -> tuple[Tensor, list[Tensor]]:
        first, lengths = gradients[0], [each.numel() for each in gradients]
        bucket = self._bucket(sum(lengths), first)
        views = [part.view(each.shape) for part, each in zip(bucket.split(lengths), gradients, strict=True)]
        for view, gradient in zip(views, gradients, strict=True):
            torch.mul(gradient, factor, out=view)
        return bucket, views

    def _bucket(self, length: int, like: Tensor) -> Tensor:
        if not like.is_cpu or not length:
            return like.new_empty(length)
        if len(self._memory.get(like.dtype, b"")) < length * like.itemsize:
            self._memory[like.dtype] = _shareable_if_possible(length * like.itemsize)
        return torch.frombuffer(self._memory[like.dtype], dtype=like.dtype, count=length)

    def _op(self, bucket: Tensor, parameters: list[Tensor], workers: int) -> Op:
        if not self.residuals:
            return all_reduce(bucket, bucket, quantized=self.bits)
        residual = self.residuals.of([(id(each), each.numel()) for each in parameters], bucket, workers)
        return all_reduce(bucket, residual.add_(bucket), quantized=self.bits, error_feedback=True)


def _shareable_if_possible(size: int) -> memoryview:
    try:
        return alloc(size)
    except Error as error:
        log.warning("tutti: the gradients travel in ordinary memory: %s", error)
        return memoryview(bytearray(size))


class DDPReducer(Reducer):
    def __init__(self, state: State, model: DDPModel, bits: int | None, error_feedback: bool) -> None:
        super().__init__(state, bits, error_feedback)
        self._model = model
        if self.bits and model.hooks:
            raise InvalidArgument("quantized takes the place of DDP's communication hook, so register none")

    def attach(self) -> None:
        if self.bits:
            self._model.hooks.append((trainers_hook, self))

    def close(self) -> None:
        if self._is_attached():
            self._model.hooks.remove((trainers_hook, self))
        super().close()

    def op_for(self, bucket: dist.GradBucket) -> Any:
        """DDP goes on calling a removed hook until the model's next restart, and the average is exact meanwhile."""
        if self.bits and self._is_attached():
            return op_for(bucket, self.bits, self.residuals, None)
        return dist.ReduceOp.AVG

    def _is_attached(self) -> bool:
        return (trainers_hook, self) in self._model.hooks


def trainers_hook(reducer: DDPReducer, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return start_average(bucket, reducer.op_for(bucket), None)


class ShardedReducer(Reducer):
    def __init__(self, state: State, model: ShardedModel, bits: int | None, error_feedback: bool) -> None:
        super().__init__(state, bits, error_feedback)
        self._model, self._undo = model, contextlib.ExitStack()
        for module, group in model.parameter_groups() if self.bits else ():
            if _is_replicated(group) and not hasattr(module, "set_custom_all_reduce"):
                raise InvalidArgument(
                    f"PyTorch {torch.__version__} has no hook with which to quantize HSDP's all-reduce: "
                    "use a release that has set_custom_all_reduce, such as 2.16, or DDP, or a mesh of one dimension"
                )
            reductions = (
                group._reduce_scatter_comm,
                getattr(group, "_all_reduce_comm", None),
            )  # 2.13 has only the first.
            if any(map(fsdp_collectives.is_custom, filter(None, reductions))):
                raise InvalidArgument("quantized takes the place of a custom reduce-scatter or all-reduce, so set none")
            if self.residuals and group.gradient_divide_factor is not None:
                raise InvalidArgument("error feedback does not support set_gradient_divide_factor: scale the loss")

    def attach(self) -> None:
        if self.residuals:
            fsdp_collectives.note_parameters()
        for module, group in self._model.parameter_groups():
            before = fsdp_collectives.collectives_of(group)
            shards = getattr(group.mesh_info, "shard_mesh_size", 1)
            if self._model.device.type == "cpu" and shards > 1:
                self._make_shareable(module, group, shards)
            if self.bits and shards > 1:
                module.set_custom_reduce_scatter(self._quantized(group._reduce_scatter_comm))
            if self.bits and _is_replicated(group):
                module.set_custom_all_reduce(self._quantized(group._all_reduce_comm))
            self._undo.callback(fsdp_collectives.restore, group, before, fsdp_collectives.collectives_of(group))

    def _make_shareable(self, module: Any, group: Any, shards: int) -> None:
        """Leaves the collectives as they are if the script has chosen them, or their memory."""
        if all(map(fsdp_collectives.is_default, (group._all_gather_comm, group._reduce_scatter_comm))):
            module.set_allocate_memory_from_process_group_for_comm(True)
            module.set_custom_reduce_scatter(fsdp_collectives.WithOrdinaryOutput(group._reduce_scatter_comm, shards))
            self._undo.callback(_adapter.load().free_unused_buffers)

    def _quantized(self, exact: Any) -> fsdp_collectives.Quantized:
        assert self.bits
        return fsdp_collectives.Quantized(exact, self.bits, self.residuals)

    def close(self) -> None:
        self._undo.close()
        super().close()


def _is_replicated(group: Any) -> bool:
    return getattr(group.mesh_info, "replicate_mesh_size", 1) > 1
