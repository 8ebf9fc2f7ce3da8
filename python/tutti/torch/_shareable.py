"""CPU tensors in shareable memory."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import InvalidArgument
from .._library import number
from . import _adapter


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Works like torch.empty on the CPU. The other ranks of the host read the tensor in place in collectives."""
    lengths = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = [number(each, "length", 1 << 63) for each in lengths]  # type: ignore[arg-type]
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"the dtype is {dtype!r}, which is not one of PyTorch's")
    tensor: Tensor = _adapter.load().empty(shape, dtype or torch.get_default_dtype())
    return tensor


def allocate_buckets() -> None:
    """Has DDP ask its back end for the memory of its buckets, unless the user has said otherwise."""
    os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
