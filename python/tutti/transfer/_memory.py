"""Finds where the elements of tensors and arrays lie."""

import itertools
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._buffer import buffer_of, contiguous_strides, is_tensor, tensor_type, type_name, wait_for_stream
from .._errors import InvalidArgument
from ._handle import Layout


class Array(NamedTuple):
    """The memory of a tensor or an array, whose strides are in bytes. It stays valid while owner is alive."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int
    writable: bool
    owner: object

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize


def _of_tensor(tensor: Any) -> Array:
    dtype, itemsize = tensor_type(tensor)
    if tensor.is_cuda:  # The kernel that fills it may not have run yet.
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()
    strides = tuple(stride * itemsize for stride in tensor.stride())
    # The storage outlives an assignment to the tensor's data.
    return Array(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, itemsize, True, tensor.untyped_storage())


def _of_interface(data: Any, interface: dict[str, Any]) -> Array:
    shape, (address, readonly) = tuple(interface["shape"]), interface["data"]
    dtype, itemsize = type_name(interface["typestr"])
    if interface["typestr"][1] == "O" or interface.get("mask") is not None:
        raise InvalidArgument("an array must hold no Python objects, and have no mask")
    wait_for_stream(interface.get("stream"))
    strides = tuple(interface.get("strides") or contiguous_strides(shape, itemsize))
    return Array(address or 0, shape, strides, dtype, itemsize, not readonly, data)


def strided(data: Any) -> Array:
    """Describes a tensor or an array that may have any strides, once its contents are ready."""
    if is_tensor(data):
        return _of_tensor(data)
    for name in ("__cuda_array_interface__", "__array_interface__"):
        if (interface := getattr(data, name, None)) is not None:
            return _of_interface(data, interface)
    raise InvalidArgument(f"want a tensor or an array, and not {type(data).__name__}")


def contiguous(data: Any) -> Array:
    """Describes a contiguous tensor, array or buffer, once its contents are ready."""
    if not is_tensor(data):
        found = buffer_of(data)
        wait_for_stream(found.stream)
        dtype = found.dtype if found.dtype.isidentifier() else "uint8"  # Records have no one type.
        return Array(found.address, (found.length,), (found.itemsize,), dtype, found.itemsize, found.writable, found)
    array = _of_tensor(data)
    if not data.is_contiguous():
        raise InvalidArgument("the tensor is not contiguous; register_cache takes strided views")
    return array


def layers_of(cache: Iterable[Any], head_axis: int | None) -> tuple[list[Array], Layout]:
    """Describes the layers of a cache, and returns the layout of one."""
    layers = [strided(layer) for layer in cache]
    if not layers or not layers[0].shape or not layers[0].size:
        raise InvalidArgument("a cache needs at least one layer, whose first axis counts its blocks")
    first = layers[0]
    for index, layer in enumerate(layers):
        if _form(layer) != _form(first):
            raise InvalidArgument(f"layer {index} has {_form(layer)}, and layer 0 has {_form(first)}")

    block_size = first.itemsize
    for stride, length in sorted(zip(first.strides[1:], first.shape[1:], strict=True)):
        if length > 1 and stride != block_size:
            raise InvalidArgument(
                f"the blocks of a layer that has {_form(first)} are not each in one piece. "
                "The first axis must count the blocks; give keys and values that lie apart as two layers."
            )
        block_size *= length
    blocks = first.shape[0]
    block_stride = first.strides[0] if blocks > 1 else block_size
    if block_stride < block_size:
        raise InvalidArgument(f"the blocks of a layer that has {_form(first)} overlap, or run backwards")
    return layers, Layout(0, blocks, block_size, 0, block_stride, *_heads_and_rows(first, head_axis))


def _form(array: Array) -> str:
    return f"the type {array.dtype}, the shape {array.shape} and the strides {array.strides} in bytes"


def _heads_and_rows(layer: Array, head_axis: int | None) -> tuple[int, int]:
    axes = len(layer.shape)
    if head_axis is not None and (not -axes < head_axis < axes or head_axis == 0):
        raise InvalidArgument(f"the head axis is {head_axis}, in a layer of {axes} axes whose first counts the blocks")
    axis = None if head_axis is None else head_axis % axes
    others = [other for other in range(1, axes) if other != axis and layer.shape[other] > 1]
    # A layout says only where the heads lie. So with the other axes in any order, equal shapes could hide a difference.
    if any(layer.strides[outer] < layer.strides[inner] for outer, inner in itertools.pairwise(others)):
        raise InvalidArgument(
            f"a layer has {_form(layer)}. Permute its axes into the order in which they lie in memory; "
            "only those of the blocks and of the heads may lie elsewhere."
        )
    if axis is None:
        return 0, 0
    # The rows are the axes that lie outside the heads. One that has the stride of a single head counts as outside it.
    outside = (other for other in others if layer.strides[other] >= layer.strides[axis])
    return layer.shape[axis], math.prod(layer.shape[other] for other in outside)
