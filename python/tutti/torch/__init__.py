"""Importing this makes "tutti" a back end of torch.distributed. It also has elastic data-parallel training."""

from .._backend import register
from ._elastic import Sampler, Trainer

__all__ = ["Sampler", "Trainer"]

register()
