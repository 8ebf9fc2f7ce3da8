"""The entry point through which PyTorch finds tutti. It can run inside "import torch", so it imports torch late."""

from typing import Any

from . import _older_torch

_is_registered = False


def register() -> None:
    global _is_registered
    import torch.distributed as dist

    if dist.is_available() and not _is_registered:
        _is_registered = True
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
        _older_torch.extend()


def _create(options: Any, _: object) -> object:
    from .torch._rendezvous import new_backend

    return new_backend(options)
