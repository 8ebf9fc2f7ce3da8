"""PyTorch's entry points. One of them runs within "import torch", so this imports nothing early."""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "tutti" not in dist.Backend.backend_list:
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _: object) -> object:
    from .torch._group import ProcessGroup

    return ProcessGroup(options)
