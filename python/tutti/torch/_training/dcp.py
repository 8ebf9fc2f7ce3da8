"""One checkpoint, in the format of torch.distributed.checkpoint, written without any collective.

Beside that format's files, a checkpoint has two of its own:

    tutti.json    {"version": 1, "step": the number of committed steps}
    tutti.pickle  a dictionary: "skeleton" is the pickle of the state with None for each tensor, and "tensors" has a
                  tuple for each of those: its path, its dtype, its shape, whether it was on a GPU, whether it was a
                  DTensor, and the dimension along which it was sharded, or None

Each shard is written by itself, along with a list of what it has. Whoever finds all the lists writes the metadata.
"""

import io
import json
import os
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from ..._errors import InvalidArgument, Unrecoverable
from .models import WHOLE, Layout, Model
from .state import Entry, Image, State

VERSION = 1


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__()
        self._data = data

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self._data[write_item.index.fqn]


def write_shard(directory: Path, image: Image, shard: int, model: Model) -> None:
    """The image is in host memory. Shard 0 also has everything that is not sharded."""
    items, data, paths = [], dict[str, Any](), {}
    for entry, tensor in zip(image.entries, image.tensors, strict=True):
        if entry.path[0] != "caches" and (shard == 0 or entry.layout.dim is not None and tensor.numel()):
            offsets = torch.Size(model.offsets(entry.shape, entry.layout, shard))
            chunk = ChunkStorageMetadata(offsets, tensor.shape)
            description = TensorWriteData(chunk, TensorProperties(entry.dtype), torch.Size(entry.shape))
            items.append(WriteItem(MetadataIndex(entry.name, offsets), WriteItemType.SHARD, tensor_data=description))
            data[entry.name], paths[entry.name] = tensor, entry.path
    if shard == 0:
        tree = pickle.loads(image.skeleton)
        parents = {entry.path[:end] for entry in image.entries for end in range(len(entry.path))}
        for path, value in _values({key: tree[key] for key in ("model", "optimizer", "also")}, (), parents):
            if (name := ".".join(map(str, path))) not in data:
                data[name], paths[name] = io.BytesIO(), path
                torch.save(value, data[name])
                items.append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
        tensors = [(*entry[:4], *entry.layout) for entry in image.entries if entry.path[0] != "caches"]
        skeleton = pickle.dumps(tree | {"caches": {}})
        _write(directory / "tutti.pickle", pickle.dumps({"skeleton": skeleton, "tensors": tensors}))
        _write(directory / "tutti.json", json.dumps({"version": VERSION, "step": tree["progress"]["steps"]}).encode())
    writer = _writer(directory)
    plan = writer.prepare_global_plan([SavePlan([])] * shard + [SavePlan(items)])[shard]
    results = writer.write_data(plan, _Planner(data)).wait()
    _write(directory / f"{shard}.unfinished", pickle.dumps((items, paths, results)))
    (directory / f"{shard}.unfinished").rename(directory / f"{shard}.list")


def _values(node: Any, path: tuple[Any, ...], parents: set[Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Flattens a state as PyTorch does, which keeps a list whole unless it has tensors or dictionaries."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _values(value, (*path, key), parents)
    elif isinstance(node, list | tuple) and (path in parents or any(isinstance(each, dict) for each in node)):
        for index, value in enumerate(node):
            yield from _values(value, (*path, index), parents)
    else:
        yield path, node


def has_all_shards(directory: Path, shards: int) -> bool:
    return len(list(directory.glob("*.list"))) == shards


def write_metadata(directory: Path, shards: int) -> None:
    lists = [directory / f"{shard}.list" for shard in range(shards)]
    items, paths, results = zip(*(pickle.loads(each.read_bytes()) for each in lists), strict=True)
    _, metadata = create_default_global_save_plan([SavePlan(each) for each in items])
    metadata.planner_data = {name: path for each in paths for name, path in each.items()}
    _writer(directory).finish(metadata, list(results))
    for each in lists:
        each.unlink()


def _writer(directory: Path) -> dcp.FileSystemWriter:
    writer = dcp.FileSystemWriter(directory, sync_files=True, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    return writer


def _write(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def load(directory: Path, state: State) -> None:
    """Reads this rank's part straight into place, however many ranks wrote the checkpoint."""
    try:
        version = json.loads((directory / "tutti.json").read_bytes())["version"]
        if version != VERSION:
            raise InvalidArgument(f"it has version {version}, and this release of tutti reads version {VERSION}")
        saved = pickle.loads((directory / "tutti.pickle").read_bytes())
        entries = _for_this_model([Entry._make((*each[:4], Layout(*each[4:]))) for each in saved["tensors"]], state)
        places = state.places_for(entries)
        wanted = {
            entry.name: state.model.whole_of(place, entry.shape, entry.layout)
            for entry, place in zip(entries, places, strict=True)
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(wanted, storage_reader=dcp.FileSystemReader(directory), no_dist=True)
        state.install(Image(saved["skeleton"], entries, places))
    except (Exception, dcp.CheckpointException) as error:
        raise Unrecoverable(f"cannot resume from {directory}: {error}. To start without it, move it away.") from error


def _for_this_model(entries: list[Entry], state: State) -> list[Entry]:
    """Gives each tensor the layout and the device that it has here, or that its parameter has."""
    own = {entry.path: entry for entry in state.capture().entries}
    adapted = []
    for entry in entries:
        like = own.get(entry.path) or own.get(("model", *entry.path[-2:-1]))
        if entry.path[0] == "model" and like and like.shape != entry.shape:
            raise InvalidArgument(f"it has {entry.name} with the shape {entry.shape}, and the model has {like.shape}")
        if like and like.shape == entry.shape and entry.path[-1] != "step":
            entry = entry._replace(is_on_gpu=like.is_on_gpu, layout=like.layout)
        adapted.append(entry if state.model.is_sharded else entry._replace(layout=WHOLE))
    return adapted
