"""Training that survives the loss of workers, quantised reductions, and tensors in shareable memory.

Importing this package also registers "tutti" with torch.distributed.
"""

from .._backend import register
from ._quantization import QuantizedState, quantized, quantized_hook
from ._shareable import empty
from ._training.sampler import Sampler
from ._training.trainer import Trainer

__all__ = ["QuantizedState", "Sampler", "Trainer", "empty", "quantized", "quantized_hook"]

register()
