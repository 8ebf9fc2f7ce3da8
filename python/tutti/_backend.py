"""The entry point through which PyTorch finds tutti. It can run inside "import torch", so it imports torch late."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

from . import _older_torch

_is_registered = False


def register() -> None:
    global _is_registered
    import torch.distributed as dist

    if dist.is_available() and not _is_registered:
        _is_registered = True
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
        _older_torch.extend()
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        handlers["env"] = functools.partial(_meet, handlers["env"])


def _meet(pytorchs: Callable[..., Iterator[Any]], url: str, **options: Any) -> Iterator[Any]:
    """Takes the place of PyTorch's env:// rendezvous in an elastic job, but only where that would fail."""
    given = dict(parse_qsl(urlparse(url).query))
    rank = given.get("rank") or os.environ.get("RANK")
    if rank and os.environ.get("MASTER_ADDR") or not finds_group():
        return pytorchs(url, **options)
    from .torch._training.roster import take_seat

    return iter([take_seat(rank, given.get("world_size") or os.environ.get("WORLD_SIZE"))])


def finds_group() -> bool:
    """Reports whether the environment tells a new process where to look for an elastic group."""
    rendezvous = os.environ.get("TUTTI_RENDEZVOUS", "").strip()
    return bool(os.environ.get("TUTTI_JOIN", "").strip()) or rendezvous.startswith(("file:", "etcd:"))


def _create(options: Any, _: object) -> object:
    from .torch._rendezvous import new_backend

    return new_backend(options)
