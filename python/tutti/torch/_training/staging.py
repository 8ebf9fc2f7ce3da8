"""Turns the tensors of a Trainer into buffers for operations."""

import torch
from torch import Tensor

from ..._buffer import Buffer
from ..._errors import InvalidArgument


class Staging:
    """Provides buffers for tensors that an operation reads and writes. A tensor that is not contiguous is copied."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def buffer_of(self, tensor: Tensor) -> Buffer:
        check_supported(tensor)
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            contiguous = tensor.new_empty(tensor.shape).copy_(tensor.detach())
            self._copies.append((tensor, contiguous))
            tensor = contiguous
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Buffer(tensor.data_ptr(), tensor.numel(), dtype, tensor.element_size(), tensor.is_cuda, True, tensor)

    @torch.no_grad()
    def finish(self) -> None:
        """Copies the results back into the tensors that went through a copy."""
        for tensor, contiguous in self._copies:
            tensor.copy_(contiguous)


def check_supported(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InvalidArgument(
            f"a Trainer does not support sparse, quantized or nested tensors: {tensor.layout}, {tensor.dtype}"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgument(f"tutti does not support tensors on {tensor.device}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InvalidArgument(f"a Trainer does not support {type(tensor).__name__}")
