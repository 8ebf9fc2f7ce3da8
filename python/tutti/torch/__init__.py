"""Training that survives the loss of workers. Importing this package also registers "tutti" with torch.distributed."""

from .._backend import register
from ._training.sampler import Sampler
from ._training.trainer import Trainer

__all__ = ["Sampler", "Trainer"]

register()
