"""The state of a job, as tensors and a small description."""

import math
import operator
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._errors import InvalidArgument
from .models import Layout, Model, is_dtensor
from .sampler import Sampler
from .small_state import Recorded, SmallState
from .trees import Path, leaves, map_leaves

STEP_KEY = "tutti_step"
"""The optimizer's first parameter group keeps the step under this key, which so travels in its state_dict."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class Progress:
    """Where a job stands when it enters one of the script's calls of the Trainer."""

    steps: int = 0
    version: int = 0
    """It rises with each call, and so names the state at the call's entry."""
    call: str = "start"
    """The kind of that call: step, evaluate or close. It is "start" in the constructor, and between calls."""
    function: str = ""
    """The name of the function that the call has been given."""
    step_functions: frozenset[str] = frozenset()
    """The names of those that all workers have given to some step. Others may come from an edit of the script."""
    evaluations: int = 0
    """How many there have been since the last step."""
    has_stepped: bool = False
    """Whether the script has got as far as its first step."""
    resumed_from: int | None = None
    """The checkpoint that the job has started from, until its first step."""
    loss: float = math.nan
    results: dict[str, Any] = field(default_factory=dict)
    """The last result of each function that has been given to evaluate."""
    journal: dict[tuple[int, int], tuple[str, Any, Recorded]] = field(default_factory=dict)
    """The calls from the last step but one onward, by the steps and the evaluations with which each has ended.

    Each has a step's function or an evaluation's call site, the result, and the small state that the call has left.
    """
    before_last_step: Recorded = field(default_factory=dict)


class Entry(NamedTuple):
    """Describes one rank's part of a tensor in the state."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    """That of the whole tensor."""
    is_on_gpu: bool
    layout: Layout

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))


class Image(NamedTuple):
    """One rank's state at one time. The tensors may be the model's own, or copies."""

    skeleton: bytes
    """The pickle of the state's nested dictionaries, with None in place of each tensor."""
    entries: list[Entry]
    tensors: list[Tensor]

    def whole_tensors(self) -> list[Tensor]:
        return [tensor for entry, tensor in zip(self.entries, self.tensors, strict=True) if entry.layout.dim is None]

    def copied_to_host(self) -> "Image":
        copies = [each.to("cpu", copy=True, memory_format=torch.contiguous_format) for each in self.tensors]
        return self._replace(tensors=copies)


class _Section(NamedTuple):
    """A part of an image."""

    tree: Any
    entries: list[Entry]
    tensors: list[Tensor]


class _Cached:
    """A section, and the objects that it was made from. It tells quickly whether they are still the same."""

    def __init__(self, section: _Section, sources: list[Any]) -> None:
        self.section, self._sources = section, sources
        self._dtensors = [each for each in sources if is_dtensor(each)]
        self._others = [each for each in sources if _is_dense(each) and not is_dtensor(each)]
        self._addresses = self._present_addresses()

    def is_made_of(self, sources: list[Any]) -> bool:
        are_same = len(sources) == len(self._sources) and all(map(operator.is_, sources, self._sources))
        return are_same and self._present_addresses() == self._addresses

    def _present_addresses(self) -> list[int]:
        local_parts = map(operator.attrgetter("_local_tensor"), self._dtensors)
        return list(map(Tensor.data_ptr, (*local_parts, *self._others)))


def _is_dense(leaf: Any) -> bool:
    """Any other tensor is small or rare, and goes into the skeleton."""
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_quantized


class State:
    """The model, the optimizer, the objects in also, and the job's progress."""

    def __init__(self, model: Model, optimizer: Optimizer, also: Sequence[Stateful], sampler: Sampler) -> None:
        self.model, self.optimizer, self.also, self.sampler = model, optimizer, list(also), sampler
        self.optimizers = [each for each in (optimizer, *also) if isinstance(each, Optimizer)]
        self.small = SmallState([optimizer, *also])
        self.progress = Progress()
        self._cached_model: _Cached | None = None
        self._cached_moments: _Cached | None = None

    def capture(self) -> Image:
        """Returns the present state. Its tensors are not copies.

        A GPU is idle while this runs between two steps. So the two large sections are described anew only if they have
        other tensors than before.
        """
        optimizer, *also = (self._state_of(each) for each in (self.optimizer, *self.also))
        model, moments = self._describe_model(), self._describe_moments(optimizer)
        if moments.tree:
            optimizer = optimizer | {"state": {}}
        rest = self._describe((), {"optimizer": optimizer, "also": also})
        tree = model.tree | rest.tree | {"progress": vars(self.progress), "sampler": self.sampler._settings()}
        if moments.tree:
            tree["optimizer"]["state"] = moments.tree
        entries = [*model.entries, *moments.entries, *rest.entries]
        return Image(pickle.dumps(tree), entries, [*model.tensors, *moments.tensors, *rest.tensors])

    def _describe_model(self) -> _Section:
        if self._cached_model and self._cached_model.is_made_of(self.model.tensors()):
            return self._cached_model.section
        saved, caches = self.model.state()
        sources = self.model.tensors()
        section, known = self._describe((), {"model": saved, "caches": caches}), set(map(id, sources))
        has_extra_state = not all(_is_dense(each) and id(each) in known for each in saved.values())
        self._cached_model = None if has_extra_state else _Cached(section, sources)
        return section

    def _describe_moments(self, optimizer: Any) -> _Section:
        """The moments are the optimizer's state for each parameter."""
        moments = optimizer["state"] if _is_standard(optimizer) else {}
        sources = [value for each in moments.values() for value in (each.values() if type(each) is dict else [each])]
        cached = self._cached_moments
        if cached and cached.section.tree.keys() == moments.keys() and cached.is_made_of(sources):
            return cached.section
        section = self._describe(("optimizer", "state"), moments)
        is_flat = all(_is_dense(each) or isinstance(each, int | float | None) for each in sources)
        self._cached_moments = _Cached(section, sources) if is_flat else None
        return section

    def _describe(self, path: Path, tree: Any) -> _Section:
        entries, tensors = [], []

        def take_out(path: Path, leaf: Any) -> Any:
            if not _is_dense(leaf):
                return leaf
            local, layout = self.model.local_part(leaf)
            entries.append(Entry(path, local.dtype, tuple(leaf.shape), local.is_cuda, layout))
            tensors.append(local)
            return None

        return _Section(map_leaves(take_out, tree, path), entries, tensors)

    def places_for(self, entries: Sequence[Entry]) -> list[Tensor]:
        """Returns the tensors into which another state goes. They are the present state's, where that has them."""
        present = self.capture()
        found = {entry.path: (entry, tensor) for entry, tensor in zip(present.entries, present.tensors, strict=True)}
        places = []
        for entry in entries:
            own, tensor = found.get(entry.path, (None, None))
            if (
                own
                and tensor is not None
                and (own.dtype, own.shape, own.layout) == (entry.dtype, entry.shape, entry.layout)
            ):
                places.append(tensor)
            else:
                device = self.model.device if entry.is_on_gpu else "cpu"
                places.append(
                    torch.empty(self.model.local_shape(entry.shape, entry.layout), dtype=entry.dtype, device=device)
                )
        return places

    def install(self, image: Image) -> None:
        """Makes an image the present state. Its tensors are those of places_for, and have been filled."""
        tensors = {
            entry.path: self.model.whole_of(tensor, entry.shape, entry.layout)
            for entry, tensor in zip(image.entries, image.tensors, strict=True)
        }
        tree = pickle.loads(image.skeleton)
        progress, sampler = tree.pop("progress"), tree.pop("sampler")
        if sampler != self.sampler._settings():
            raise InvalidArgument(
                f"the job has used a Sampler with {sampler}, and this one has {self.sampler._settings()}"
            )
        if len(tree["also"]) != len(self.also):
            raise InvalidArgument(f"the job has had {len(tree['also'])} objects in also, and has {len(self.also)} here")
        tree = map_leaves(tensors.get, tree)
        self.model.load_state(tree["model"])
        for each, saved in zip((self.optimizer, *self.also), (tree["optimizer"], *tree["also"]), strict=True):
            if isinstance(each, Optimizer) and _is_standard(saved):
                self._load_optimizer(each, saved)
            else:
                each.load_state_dict(saved)
        self.progress = Progress(
            **{each.name: progress[each.name] for each in fields(Progress) if each.name in progress}
        )
        self._cached_moments = None

    @torch.no_grad()
    def restore(self, image: Image) -> None:
        """Copies an image into the present state."""
        places = self.places_for(image.entries)
        for place, tensor in zip(places, image.tensors, strict=True):
            place.copy_(tensor)
        self.install(image._replace(tensors=places))

    def parameters(self) -> list[Tensor]:
        """Returns those that get gradients. A plain model's optimizers may have more than the model does."""
        optimized = (each for optimizer in self.optimizers for each in parameters_of(optimizer))
        others = {id(each): each for each in optimized if id(each) not in self.model.names}
        return [each for each in (*self.model.parameters, *others.values()) if each.requires_grad]

    def scalars(self) -> Iterator[tuple[Path, Any]]:
        """Yields the numbers in the state that are not in tensors, such as learning rates."""
        groups = [
            {key: value for key, value in each.items() if key != "params"} for each in self.optimizer.param_groups
        ]
        others = [each.state_dict() for each in self.also]
        for path, leaf in leaves({"optimizer": {"param_groups": groups}, "also": others}):
            if isinstance(leaf, int | float):
                yield path, leaf

    def _state_of(self, stateful: Stateful) -> Any:
        """An optimizer's state goes by the names of its parameters, as in torch.distributed.checkpoint."""
        saved = stateful.state_dict()
        if not isinstance(stateful, Optimizer) or not _is_standard(saved):
            return saved
        return _renamed(saved, self._names(stateful))

    def _names(self, optimizer: Optimizer) -> list[str]:
        parameters = parameters_of(optimizer)
        return [self.model.names.get(id(each), f"parameter {index}") for index, each in enumerate(parameters)]

    def _load_optimizer(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        names, saved_names = self._names(optimizer), _keys_of(saved)
        if names != saved_names:
            differing = sorted(set(names) ^ set(saved_names))[:3] or "their order"
            raise InvalidArgument(f"the job's optimizer has had other parameters than this one: see {differing}")
        optimizer.load_state_dict(_renamed(saved, range(len(names))))
        # PyTorch has converted the state to its parameter's type, which would round the moments of 16-bit parameters.
        parameters = parameters_of(optimizer)
        for name, parameter in zip(names, parameters, strict=True):
            for key, value in saved["state"].get(name, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                    optimizer.state[parameter][key] = value.to(loaded.device)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _is_standard(saved: Any) -> bool:
    return isinstance(saved, dict) and "state" in saved and "param_groups" in saved


def _keys_of(saved: dict[str, Any]) -> list[Any]:
    return [key for group in saved["param_groups"] for key in group["params"]]


def _renamed(saved: dict[str, Any], keys: Sequence[Any]) -> dict[str, Any]:
    """Returns an optimizer's state_dict with other keys for its parameters."""
    new = dict(zip(_keys_of(saved), keys, strict=True))
    return saved | {
        "state": {new.get(key, key): value for key, value in saved["state"].items()},
        "param_groups": [group | {"params": [new[key] for key in group["params"]]} for group in saved["param_groups"]],
    }
