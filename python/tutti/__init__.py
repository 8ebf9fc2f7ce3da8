"""Collectives on NumPy arrays, tensors, and anything with the buffer protocol or __cuda_array_interface__.

    comm = tutti.init_from_env()
    comm.do(tutti.all_reduce(mean, gradient, "avg"))

tutti.elastic and tutti.transfer need no PyTorch either. tutti.torch has the back end for torch.distributed.
"""

from ._comm import Comm, init, init_from_env, new_id
from ._errors import Error, InvalidArgument, PeerError, Timeout
from ._ops import (
    Op,
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from ._request import Request, poll
from ._shareable import alloc

__all__ = [
    "Comm",
    "Error",
    "InvalidArgument",
    "Op",
    "PeerError",
    "Request",
    "Timeout",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "alloc",
    "barrier",
    "broadcast",
    "gather",
    "init",
    "init_from_env",
    "new_id",
    "poll",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
]
