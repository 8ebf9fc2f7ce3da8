"""Objects and tensors on a communicator."""

import contextlib
import pickle
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._buffer import Buffer
from ..._comm import Comm
from ..._errors import Error, PeerError, Timeout
from ..._ops import Reduction, all_gather, all_reduce, recv, send
from .staging import Staging

PIECE = 64 << 20
"""A tensor that is not in host memory travels in pieces of this many bytes."""

_UNUSED_TAG = 1


def all_reduce_tensor(comm: Comm, tensor: Tensor, op: Reduction = "sum") -> None:
    """Works in place, on a contiguous tensor in host memory."""
    buffer = Staging().buffer_of(tensor)
    comm.do(all_reduce(buffer, buffer, op))


def gather_objects(comm: Comm, own: object) -> list[Any]:
    """Returns every rank's object, by rank."""
    data = pickle.dumps(own)
    sizes = array("q", [0] * comm.size)
    comm.do(all_gather(sizes, array("q", [len(data)])))
    gathered = bytearray(sum(sizes))
    comm.do(all_gather(gathered, data, counts=sizes))
    objects, rest = [], memoryview(gathered)
    for size in sizes:
        objects.append(pickle.loads(rest[:size]))
        rest = rest[size:]
    return objects


def exchange_objects(comm: Comm, outgoing: Mapping[int, object], sources: Sequence[int] = ()) -> dict[int, Any]:
    """Sends an object to each of some ranks, and returns one from each of the sources."""
    data = {peer: pickle.dumps(each) for peer, each in outgoing.items()}
    sizes = {peer: array("q", [0]) for peer in sources}
    comm.do(
        *(send(array("q", [len(each)]), peer) for peer, each in data.items()),
        *(recv(size, peer) for peer, size in sizes.items()),
    )
    incoming = {peer: bytearray(size[0]) for peer, size in sizes.items()}
    comm.do(*(send(each, peer) for peer, each in data.items()), *(recv(each, peer) for peer, each in incoming.items()))
    return {peer: pickle.loads(each) for peer, each in incoming.items()}


def send_tensors(comm: Comm, tensors: Sequence[Tensor], peers: Sequence[int]) -> None:
    for tensor in tensors:
        for piece in _pieces(tensor.detach().resolve_conj().resolve_neg().contiguous()):
            on_host = bytes_of(piece.cpu())
            comm.do(*(send(on_host, peer) for peer in peers))


def receive_tensors(comm: Comm, tensors: Sequence[Tensor], peer: int) -> None:
    """Receives what send_tensors sends. A contiguous tensor in host memory takes no copy."""
    for tensor in map(Tensor.detach, tensors):
        is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        contiguous = tensor if is_plain else tensor.new_empty(tensor.shape)
        for piece in _pieces(contiguous):
            on_host = piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
            comm.do(recv(bytes_of(on_host), peer))
            piece.copy_(on_host)
        tensor.copy_(contiguous)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel():
        yield from tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).split(PIECE)


def bytes_of(tensor: Tensor) -> Buffer:
    """The tensor is contiguous, and in host memory."""
    return Buffer(tensor.data_ptr(), tensor.nbytes, "uint8", 1, False, True, tensor)


def fail(comm: Comm) -> None:
    """Fails a communicator on every rank, by cancelling a receive that nothing matches."""
    with contextlib.suppress(Error):
        request = comm.start(recv(bytearray(1), (comm.rank + 1) % comm.size, _UNUSED_TAG))
        request.cancel()
        request.wait()


def is_failure(error: BaseException) -> bool:
    """Reports whether the error is that of a failed communicator, which a repair may cure."""
    return type(error) in (Error, PeerError, Timeout)
