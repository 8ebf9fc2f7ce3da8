"""Elastic data-parallel training. Importing this package also registers "tutti" with torch.distributed."""

from .._backend import register
from ._elastic import Sampler, Trainer

__all__ = ["Sampler", "Trainer"]

register()
