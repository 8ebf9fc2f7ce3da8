"""How a step's gradients travel: in shareable memory on the CPU, and quantised if the script asks for that."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._comm import Comm
from ..._errors import InvalidArgument
from ..._ops import QUANTIZABLE, Op, all_reduce, check_bits
from ..._shareable import alloc
from .._quantization import op_for, quantized, start_average
from .._residuals import Residuals
from .._shareable import allocate_buckets
from .models import DDPModel, ShardedModel
from .staging import Staging, check_supported
from .state import State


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
        self.bits = self.residuals = None

    def begin(self) -> None:
        """Begins an attempt at a step. The residuals are in the units of the loss's scale, so they end with that."""
        if self.residuals:
            scales = [each.get_scale() for each in self._scalers]
            if not self._is_committed or scales != self._scales:
                self.residuals.drop()
            self._is_committed, self._scales = False, scales

    def commit(self) -> None:
        self._is_committed = True

    def forget(self) -> None:
        """Is for a worker whose state may now come from other gradients than those that it has reduced."""
        self._is_committed = False


class PlainReducer(Reducer):
    """Packs the gradients of each type into one bucket, and leaves views of that in the parameters."""

    def __init__(self, state: State, bits: int | None, error_feedback: bool) -> None:
        super().__init__(state, bits, error_feedback)
        self._memory: dict[torch.dtype, _Reusable] = defaultdict(_Reusable)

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
        staging, ops, packed = Staging(), list[Op](), list[tuple[Any, Tensor]]()
        for (device, _), group in groups.items():
            if device.type == "cuda" and not self.bits:  # A bucket would only take more of the GPU's memory.
                gradients = [each.grad for each in group]
                torch._foreach_mul_(gradients, factor)
                ops += [all_reduce(each, each) for each in map(staging.buffer_of, gradients)]
            else:
                bucket, views = self._pack([each.grad for each in group], factor)
                ops.append(self._op(bucket, group))
                packed += zip(group, views, strict=True)
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        comm.do(*ops)
        staging.finish()
        for parameter, view in packed:
            # Fused optimizers need a gradient with its parameter's strides.
            parameter.grad = view.detach() if parameter.is_contiguous() else parameter.grad.copy_(view)

    def _pack(self, gradients: list[Tensor], factor: float) -> tuple[Tensor, list[Tensor]]:
        first, lengths = gradients[0], [each.numel() for each in gradients]
        if first.is_cpu and any(lengths):
            bucket = torch.frombuffer(self._memory[first.dtype].lend(sum(lengths) * first.itemsize), dtype=first.dtype)
        else:
            bucket = first.new_empty(sum(lengths))
        views = [part.view(each.shape) for part, each in zip(bucket.split(lengths), gradients, strict=True)]
        for view, gradient in zip(views, gradients, strict=True):
            torch.mul(gradient, factor, out=view)
        return bucket, views

    def _op(self, bucket: Tensor, parameters: list[Tensor]) -> Op:
        if not self.residuals:
            return all_reduce(bucket, bucket, quantized=self.bits)
        residual = self.residuals.of([(id(each), each.numel()) for each in parameters], bucket)
        return all_reduce(bucket, residual.add_(bucket), quantized=self.bits, error_feedback=True)


class _Reusable:
    """Shareable memory that serves step after step, unless the script has kept a gradient that lies in it."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._lent: weakref.ref[memoryview] | None = None

    def lend(self, size: int) -> memoryview:
        if len(self._memory) < size or self._lent and self._lent() is not None:
            self._memory = alloc(size)
        view = self._memory[:size]
        self._lent = weakref.ref(view)
        return view


class DDPReducer(Reducer):
    def __init__(self, state: State, model: DDPModel, bits: int | None, error_feedback: bool) -> None:
        super().__init__(state, bits, error_feedback)
        self._model = model
        if self.bits and model.hooks:
            raise InvalidArgument("quantized takes the place of DDP's communication hook, so register none")

    def attach(self) -> None:
        if self._model.device.type == "cpu":
            allocate_buckets()
        if self.bits:
            self._model.hooks.append((trainers_hook, self))

    def close(self) -> None:
        """DDP cannot remove a hook, so that goes on with exact averages until the model gets a new reducer."""
        if (trainers_hook, self) in self._model.hooks:
            self._model.hooks.remove((trainers_hook, self))
        super().close()


def trainers_hook(reducer: DDPReducer, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    op = op_for(bucket, reducer.bits, reducer.residuals) if reducer.bits else dist.ReduceOp.AVG
    return start_average(bucket, op, None)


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
            if not _is_pytorchs(group._reduce_scatter_comm) or not _is_pytorchs(getattr(group, _ALL_REDUCE, None)):
                raise InvalidArgument("quantized takes the place of a custom reduce-scatter or all-reduce, so set none")
            if self.residuals and group.gradient_divide_factor is not None:
                raise InvalidArgument("error feedback does not support set_gradient_divide_factor: scale the loss")

    def attach(self) -> None:
        for module, group in self._model.parameter_groups():
            is_sharded = getattr(group.mesh_info, "shard_mesh_size", 1) > 1
            is_default = _is_pytorchs(group._all_gather_comm) and _is_pytorchs(group._reduce_scatter_comm)
            if self._model.device.type == "cpu" and is_sharded and is_default:
                module.set_allocate_memory_from_process_group_for_comm(True)
            if self.bits and is_sharded:
                self._quantize(module.set_custom_reduce_scatter, group._reduce_scatter_comm)
            if self.bits and _is_replicated(group):
                self._quantize(module.set_custom_all_reduce, getattr(group, _ALL_REDUCE))

    def _quantize(self, set_custom: Any, exact: Any) -> None:
        set_custom(_QuantizedCollective(self, exact))
        self._undo.callback(set_custom, exact)

    def close(self) -> None:
        self._undo.close()
        super().close()


_ALL_REDUCE = "_all_reduce_comm"
"""Only the newer releases of PyTorch give a parameter group this attribute."""


def _is_replicated(group: Any) -> bool:
    return getattr(group.mesh_info, "replicate_mesh_size", 1) > 1


def _is_pytorchs(collective: object) -> bool:
    """Reports whether one of FSDP2's collectives is absent, or is a plain call of torch.distributed."""
    return collective is None or type(collective).__name__.startswith(("Default", "ProcessGroupAlloc"))


class _QuantizedCollective:
    """FSDP2's reduce-scatter or all-reduce of one parameter group, with another op. FSDP2 names all arguments."""

    def __init__(self, reducer: Reducer, exact: Any) -> None:
        self._reducer, self._exact = reducer, exact
        self.allocate = exact.allocate

    def __call__(self, *, op: Any, **arguments: Any) -> Any:
        bits, residuals = self._reducer.bits, self._reducer.residuals
        assert bits
        source = arguments["input_tensor" if "input_tensor" in arguments else "tensor"]
        residual = residuals.of([(id(self), source.numel())], source) if residuals else None
        return self._exact(op=quantized(op, bits, residual=residual), **arguments)
