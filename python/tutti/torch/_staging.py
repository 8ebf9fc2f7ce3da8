import torch
from torch import Tensor

from .._buffer import Buffer
from .._errors import InvalidArgument


class Staging:
    """Gives buffers to tensors that an operation reads and writes. One that is not contiguous goes through a copy."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []

    def buffer_of(self, tensor: Tensor) -> Buffer:
        _check(tensor)
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            stand_in = tensor.new_empty(tensor.shape).copy_(tensor.detach())
            self._copies.append((tensor, stand_in))
            tensor = stand_in
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Buffer(tensor.data_ptr(), tensor.numel(), dtype, tensor.element_size(), tensor.is_cuda, True, tensor)

    @torch.no_grad()
    def finish(self) -> None:
        """Copies results to where they belong."""
        for tensor, stand_in in self._copies:
            tensor.copy_(stand_in)


def _check(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise InvalidArgument(
            f"a Trainer does not support sparse, quantized or nested tensors: {tensor.layout}, {tensor.dtype}"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgument(f"tutti does not support tensors on {tensor.device}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InvalidArgument(f"a Trainer does not support {type(tensor).__name__}: give it the plain model")
