"""Quantised reductions on a process group, and a communication hook for DDP that uses them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidArgument
from .._ops import check_bits
from . import _adapter
from ._residuals import Residuals


def quantized(op: Any = dist.ReduceOp.SUM, bits: int = 8, *, residual: Tensor | None = None) -> dist.ReduceOp:
    """Returns an op for all_reduce and reduce_scatter that rounds what crosses hosts to 8 or 4 bits a value.

    op is SUM, AVG or a PREMUL_SUM. A residual turns on error feedback: the call reduces the sum of its input and the
    residual, and leaves in the residual what the rounding lost. It is like the input, and begins as zeros.
    """
    if not isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType):
        raise InvalidArgument(f"the op is {op!r}: want one of torch.distributed.ReduceOp")
    if op is dist.ReduceOp.PREMUL_SUM:
        raise InvalidArgument("the op is PREMUL_SUM without a factor: want one that has it")
    if residual is not None and not isinstance(residual, Tensor):
        raise InvalidArgument(f"the residual is a {type(residual).__name__}: want a tensor like the input")
    made: dist.ReduceOp = _adapter.load().quantized(op, check_bits(bits), residual)
    return made


def start_average(bucket: dist.GradBucket, op: Any, group: dist.ProcessGroup | None) -> torch.futures.Future[Tensor]:
    """Returns the future that DDP expects of a hook."""
    work = dist.all_reduce(bucket.buffer(), op, group, async_op=True)
    future: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


def op_for(bucket: dist.GradBucket, bits: int, residuals: Residuals | None, group: dist.ProcessGroup | None) -> Any:
    """Returns the op that averages a bucket. A sparse gradient has a bucket to itself, and stays exact."""
    if bucket.buffer().is_sparse:
        return dist.ReduceOp.AVG
    # DDP discards the result for a parameter that no rank has used. So where this rank has no gradient, it holds back
    # the parameter's residual, and uses a second one.
    parts = [((id(each), each.grad is None), each.numel()) for each in bucket.parameters()]
    residual = residuals.of(parts, bucket.buffer(), dist.get_world_size(group)) if residuals else None
    return quantized(dist.ReduceOp.AVG, bits, residual=residual)


class QuantizedState:
    """The state of quantized_hook, for one model.

    process_group is that of the model. It may be left out for the default group, if this rank is in no smaller one.

    With error_feedback it keeps a residual as large as the gradients. A copy or a pickle of it has none.
    A copy has the same group. Only a state of the default group can be pickled.
    """

    def __init__(
        self, bits: int = 8, *, error_feedback: bool = True, process_group: dist.ProcessGroup | None = None
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise InvalidArgument(f"the process_group is {process_group!r}: want the model's process_group")
        self._bits, self._group = check_bits(bits), process_group
        self._residuals = Residuals() if error_feedback else None
        self._are_finite: list[Tensor] = []  # whether each result of the last backward pass is, once it has arrived
        self._last_index: int | None = None  # of a bucket. It rises within a pass, which may skip unused buckets.

    def __copy__(self) -> "QuantizedState":
        return QuantizedState(self._bits, error_feedback=self._residuals is not None, process_group=self._group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedState":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._group is not None and self._group is not dist.group.WORLD:
            raise InvalidArgument(
                "a QuantizedState cannot be pickled with a process_group other than the default one: "
                "make a new one, since a pickle would hold nothing but its options"
            )
        return _unpickled_state, (self._bits, self._residuals is not None, self._group is not None)

    def _reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if self._last_index is None and self._group is None:  # The model's group exists before its first pass.
            _check_has_no_subgroup()
        if self._last_index is None or bucket.index() <= self._last_index:
            self._begin_pass(bucket.buffer().device)
        self._last_index = bucket.index()
        future = start_average(bucket, op_for(bucket, self._bits, self._residuals, self._group), self._group)
        return future.then(self._note_if_finite) if self._residuals else future

    def _begin_pass(self, device: torch.device) -> None:
        backend = (self._group or dist.distributed_c10d._get_default_group())._get_backend(device)
        if getattr(backend, "wrapped_pg", backend).name() != "tutti":
            raise InvalidArgument(f'quantized_hook needs the back end "tutti", and the group has "{backend.name()}"')
        # A GradScaler skips a step that has overflowed anywhere, and lowers its scale. What that step's reductions
        # lost then belongs to no gradient that was applied.
        if self._residuals and self._are_finite:
            self._residuals.keep_if(torch.stack(self._are_finite).all())
        self._are_finite = []

    def _note_if_finite(self, future: torch.futures.Future[Tensor]) -> Tensor:
        result = future.value()
        values = result._values() if result.is_sparse else result
        if values.numel():
            self._are_finite.append(torch.stack(values.aminmax()).isfinite().all())
        return result


def _unpickled_state(bits: int, error_feedback: bool, has_group: bool) -> QuantizedState:
    return QuantizedState(bits, error_feedback=error_feedback, process_group=dist.group.WORLD if has_group else None)


def _check_has_no_subgroup() -> None:
    """DDP does not tell a hook its group, and an average over the wrong ranks would go unnoticed."""
    if any(each.size() < dist.get_world_size() for each in dist.distributed_c10d._world.pg_map):
        raise InvalidArgument(
            "this rank is in several process groups, so use QuantizedState(process_group=ddp.process_group)"
        )


def quantized_hook(state: QuantizedState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages DDP's gradients with quantised reductions: ddp.register_comm_hook(QuantizedState(4), quantized_hook)."""
    if not isinstance(state, QuantizedState):
        raise InvalidArgument(f"the state of quantized_hook is a QuantizedState, and not {state!r}")
    return state._reduce(bucket)
