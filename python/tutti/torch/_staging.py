from collections.abc import Sequence

import torch
from torch import Tensor

from .._buffer import Buffer
from .._errors import InvalidArgument


class Staging:
    """Gives the tensors of one call their buffers. One that is strided, or part of a list, goes through a copy."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._copies: list[tuple[Tensor, Tensor]] = []

    def source(self, tensor: Tensor) -> Buffer:
        tensor = self._admit(tensor)
        return _buffer(tensor if _is_dense(tensor) else _dense_copy(tensor))

    def destination(self, tensor: Tensor, *, read_too: bool = False) -> Buffer:
        tensor = self._admit(tensor)
        if _is_dense(tensor):
            return _buffer(tensor)
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise InvalidArgument("an expanded tensor cannot take a result, since its elements share memory")
        stand_in = _dense_copy(tensor) if read_too else tensor.new_empty(tensor.shape)
        self._copies.append((tensor, stand_in))
        return _buffer(stand_in)

    def sources(self, tensors: Sequence[Tensor]) -> Buffer:
        """Returns them end to end."""
        whole, parts = self._join(tensors)
        with torch.inference_mode():
            for tensor, part in parts:
                part.copy_(tensor)
        return whole

    def destinations(self, tensors: Sequence[Tensor]) -> Buffer:
        whole, parts = self._join(tensors)
        self._copies += parts
        return whole

    def finish(self) -> None:
        """Copies results to where they belong."""
        copies, self._copies = self._copies, []
        if copies:
            with torch.inference_mode():
                for tensor, stand_in in copies:
                    tensor.copy_(stand_in)
            if copies[0][0].is_cuda:  # the tensors may next be used on any stream
                torch.cuda.current_stream(self.device).synchronize()

    def _join(self, tensors: Sequence[Tensor]) -> tuple[Buffer, list[tuple[Tensor, Tensor]]]:
        tensors = [self._admit(tensor) for tensor in tensors]
        if len(dtypes := {tensor.dtype for tensor in tensors}) != 1:
            raise InvalidArgument(f"a list needs tensors of one dtype, and has {dtypes or 'none'}")
        counts = counts_of(tensors)
        whole = tensors[0].new_empty(sum(counts))
        return _buffer(whole), [
            (tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, whole.split(counts), strict=True)
        ]

    def _admit(self, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise InvalidArgument(
                f"tutti does not support sparse, quantized or nested tensors: {tensor.layout}, {tensor.dtype}"
            )
        if not (tensor.is_cpu or tensor.is_cuda):
            raise InvalidArgument(f"tutti does not support tensors on {tensor.device}")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise InvalidArgument(f"tutti does not support {type(tensor).__name__}: give it the local tensor")
        if self.device is None:
            self.device = tensor.device
        elif tensor.device != self.device:
            raise InvalidArgument(f"one call has tensors on both {self.device} and {tensor.device}")
        return tensor


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _dense_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def _buffer(tensor: Tensor) -> Buffer:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Buffer(tensor.data_ptr(), tensor.numel(), dtype, tensor.element_size(), tensor.is_cuda, True, tensor)
