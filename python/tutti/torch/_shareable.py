"""CPU tensors in shareable memory."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._errors import InvalidArgument
from .._library import number
from . import _adapter

_BUCKETS_VARIABLE = "DDP_DISABLE_COMM_MEM"


def empty(*size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Returns an uninitialised CPU tensor, which the other ranks of the host read in place in collectives.

    The shape is several lengths or one sequence of them. It takes none of torch.empty's options but dtype.
    """
    lengths = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    shape = [number(each, "length", 1 << 63) for each in lengths]  # type: ignore[arg-type]
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise InvalidArgument(f"the dtype is {dtype!r}, which is not one of PyTorch's")
    tensor: Tensor = _adapter.load().empty(shape, dtype or torch.get_default_dtype())
    return tensor


@contextlib.contextmanager
def shareable_buckets() -> Iterator[None]:
    """Has DDP ask its back end for the memory of any buckets that it makes meanwhile, unless the user has chosen."""
    if _BUCKETS_VARIABLE in os.environ:
        yield
        return
    os.environ[_BUCKETS_VARIABLE] = "0"
    try:
        yield
    finally:
        del os.environ[_BUCKETS_VARIABLE]
