"""Compares the workers' replicas of the state, which drift apart if the script changes them in different ways."""

import gc
import math
import zlib

import torch
from torch import Tensor

from ..._comm import Comm
from ..._errors import InvalidArgument, Unrecoverable
from .messages import all_reduce_tensor, gather_objects
from .state import State

PERIOD = 64
"""Tensors are compared every so many steps, and also 1, 2, 4 and so on steps after the workers have changed."""

_ADVICE = (
    "Every worker must make the same changes to the state. Put whatever has a state of its own, such as a GradScaler, "
    "in also. Give a scheduler the loss that step returns, and not a worker's own."
)


class Drift(Unrecoverable):
    """The replicas differ. All workers raise this together."""

    def __init__(self, steps: int, names: list[str]) -> None:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        super().__init__(f"after {steps} steps, the workers differ in {', '.join(names[:4])}{more}. {_ADVICE}")


def check_scalers(state: State) -> None:
    """Refuses a GradScaler that is in use and is not in also. A shard has no replica in which that would show."""
    for each in gc.get_objects():
        is_scaler = issubclass(type(each), torch.amp.GradScaler)
        is_in_use = is_scaler and each.is_enabled() and each._scale is not None
        if is_in_use and not any(each is other for other in state.also):
            raise InvalidArgument("put the GradScaler in also, or a replacement would not get its scale")


def tensors_are_due(steps_since_change: int) -> bool:
    return steps_since_change > 0 and (steps_since_change % PERIOD == 0 or steps_since_change.bit_count() == 1)


def checksum_of_scalars(state: State) -> int:
    return zlib.crc32(repr(list(_scalars(state).values())).encode())


def differing_scalars(state: State, comm: Comm) -> Drift:
    """It is for workers whose checksums differ."""
    everyones = gather_objects(comm, _scalars(state))
    values = {name: [each.get(name) for each in everyones] for scalars in everyones for name in scalars}
    differing = {name: list(dict.fromkeys(each)) for name, each in values.items()}
    names = [f"{name} ({each[0]} and {each[1]})" for name, each in differing.items() if len(each) > 1]
    return Drift(state.progress.steps, names)


def _scalars(state: State) -> dict[str, str]:
    """Processors may differ in the last bits of a schedule's cosine, so nine digits count."""
    return {
        _name(state, path): f"{value:.9g}" if isinstance(value, float) else str(value)
        for path, value in state.scalars()
    }


def _name(state: State, path: tuple[object, ...]) -> str:
    if path[0] == "also" and isinstance(path[1], int):
        path = (type(state.also[path[1]]).__name__, *path[2:])
    return ".".join(map(str, path))


def compare_tensors(state: State, comm: Comm) -> None:
    """Compares norms, with a tolerance, because two kinds of processor may round an optimizer's step differently."""
    image, model = state.capture(), state.model
    has_replicas = comm.size > model.shards
    compared = [
        (entry, tensor)
        for entry, tensor in zip(image.entries, image.tensors, strict=True)
        if entry.path[0] != "caches" and (has_replicas or entry.layout.dim is None)
    ]
    norms = _norms([tensor for _, tensor in compared])
    # Each shard has a row with the largest norms, and one with the smallest. Whole tensors count as shard 0.
    extremes = torch.full(
        (model.shards if has_replicas else 1, 2, len(compared)), -math.inf, dtype=torch.float64, device="cpu"
    )
    rows = [0 if entry.layout.dim is None else model.shard for entry, _ in compared]
    extremes[rows, :, range(len(compared))] = torch.stack([norms, -norms], 1)
    all_reduce_tensor(comm, extremes, "max")
    spreads = (extremes.sum(1) / extremes[:, 0].clamp(min=1e-30)).nan_to_num(0).amax(0).tolist()
    names = [
        _name(state, entry.path)
        for (entry, _), spread in zip(compared, spreads, strict=True)
        if spread > (1e-4 if entry.dtype.itemsize < 4 else 1e-6)
    ]
    if names:
        raise Drift(state.progress.steps, names)


def _norms(tensors: list[Tensor]) -> Tensor:
    norms = torch.zeros(len(tensors), dtype=torch.float64, device="cpu")
    for device in {each.device for each in tensors}:
        indices = [index for index, each in enumerate(tensors) if each.device == device]
        floats = [_as_floats(tensors[index]) for index in indices]
        norms[indices] = torch.stack(torch._foreach_norm(floats, 2, torch.float64)).cpu()
    return norms


def _as_floats(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.abs()
    return tensor if tensor.is_floating_point() and tensor.itemsize > 1 else tensor.float()
