"""Finds the address, length and element type of a host or device array."""

import ctypes
import math
import sys
from typing import Any, NamedTuple

from ._errors import Error, InvalidArgument


class Buffer(NamedTuple):
    """Contiguous memory of length elements. The address stays valid while owner is alive."""

    address: int
    length: int
    dtype: str
    itemsize: int
    on_device: bool
    writable: bool
    owner: object
    stream: int | None = None
    """The CUDA stream that may still be writing the contents."""


def wait_for_stream(stream: int | None) -> None:
    if stream and (result := ctypes.CDLL("libcuda.so.1").cuStreamSynchronize(ctypes.c_void_p(stream))):
        raise Error(f"waiting for the array's stream gave CUDA error {result}")


class _PyBuffer(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("rest", ctypes.c_void_p * 9))


_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_FORMATS = {
    **dict.fromkeys("bhilqn", "i"),
    **dict.fromkeys("BHILQNc", "u"),
    **dict.fromkeys("efd", "f"),
    **dict.fromkeys(("Zf", "Zd", "F", "D"), "c"),
    "?": "b",
}


def _name(kind: str | None, itemsize: int, otherwise: str) -> str:
    return "bool" if kind == "b" else f"{_KINDS[kind]}{8 * itemsize}" if kind in _KINDS else otherwise


def type_name(typestr: str) -> tuple[str, int]:
    """Returns the name and the size of a type of NumPy's array interface."""
    itemsize = int(typestr[2:].partition("[")[0] or 0)
    return _name(None if typestr[0] == ">" else typestr[1], itemsize, typestr), itemsize


def is_tensor(data: object) -> bool:
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def tensor_type(tensor: Any) -> tuple[str, int]:
    """Returns the name and the size of a tensor's type. It refuses a tensor whose memory does not hold its values."""
    torch = sys.modules["torch"]
    is_lazy = tensor.is_conj() or tensor.is_neg()
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_lazy or not is_dense or is_wrapper or tensor.device.type not in ("cpu", "cuda"):
        raise InvalidArgument("want a plain dense tensor, on the CPU or on CUDA")
    return str(tensor.dtype).removeprefix("torch."), tensor.element_size()


def contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Returns the strides, in bytes, of an array that is contiguous in C's order."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def buffer_of(data: Any) -> Buffer:
    if isinstance(data, Buffer):
        return data
    if is_tensor(data):
        return _of_tensor(data)
    if (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
        return _on_device(data, interface)
    try:
        view = memoryview(data)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"want a tensor, the buffer protocol or __cuda_array_interface__: {error}") from None
    if not view.c_contiguous or "O" in "".join(view.format.split(":")[::2]):
        raise InvalidArgument("a buffer must be contiguous in C's order, and hold no Python objects")
    found = _PyBuffer()  # The address outlives this request, because the view keeps the memory.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), ctypes.byref(found), 0)
    address = found.address or 0
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(found))
    dtype = _name(_FORMATS.get(view.format.lstrip("@=<")), view.itemsize, f"format {view.format}")
    return Buffer(address, view.nbytes // max(view.itemsize, 1), dtype, view.itemsize, False, not view.readonly, view)


def _of_tensor(tensor: Any) -> Buffer:
    dtype, itemsize = tensor_type(tensor)
    if not tensor.is_contiguous():
        raise InvalidArgument("a tensor must be contiguous")
    storage = tensor.untyped_storage()  # It outlives an assignment to the tensor's data.
    if tensor.numel() and (tensor.storage_offset() + tensor.numel()) * itemsize > storage.nbytes():
        raise InvalidArgument("the storage of a tensor has been freed or shrunk")
    return Buffer(tensor.data_ptr(), tensor.numel(), dtype, itemsize, tensor.is_cuda, True, storage)


def _on_device(data: object, interface: dict[str, Any]) -> Buffer:
    shape, typestr, strides = interface["shape"], interface["typestr"], interface.get("strides") or ()
    length, (dtype, itemsize) = math.prod(shape), type_name(typestr)
    wanted = contiguous_strides(shape, itemsize)
    gaps = any(shape[i] > 1 and stride != wanted[i] for i, stride in enumerate(strides))
    if gaps and length or interface.get("mask") is not None:
        raise InvalidArgument("a device array must be contiguous in C's order, and have no mask")
    address, readonly = interface["data"]
    return Buffer(address or 0, length, dtype, itemsize, True, not readonly, data, interface.get("stream"))
