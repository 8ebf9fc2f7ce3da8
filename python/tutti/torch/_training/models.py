"""What differs between plain, DDP and FSDP2 models, and which of them a Trainer refuses."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..._errors import InvalidArgument
from .._quantization import quantized_hook
from .._shareable import shareable_buckets
from .staging import check_supported


class Layout(NamedTuple):
    """Says how a tensor lies on the ranks."""

    is_dtensor: bool = False
    dim: int | None = None
    """The dimension along which it is sharded, if it is."""


WHOLE = Layout()


def model_of(module: nn.Module) -> "Model":
    """Returns the Model of the right kind, or refuses the module."""
    inner = list(module.modules())
    wrappers = [each for each in inner if isinstance(each, DistributedDataParallel)]
    if any(type(each).__name__ == "FullyShardedDataParallel" for each in inner):
        raise InvalidArgument("a Trainer does not support FullyShardedDataParallel: use fully_shard")
    if any(is_dtensor(each) for each in module.parameters()) or any(map(_is_fsdp, inner)):
        if wrappers:
            raise InvalidArgument(
                "a Trainer does not support DDP around sharded parameters: use fully_shard on a 2-D mesh"
            )
        return ShardedModel(module)
    if wrappers and _uncompiled(module) is not wrappers[0] or len(wrappers) > 1:
        raise InvalidArgument("a Trainer supports DistributedDataParallel only around the whole model")
    return DDPModel(wrappers[0]) if wrappers else Model(module)


def is_dtensor(tensor: Tensor) -> bool:
    """The module takes a second to import, and a program that has a DTensor has imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def reshard_all() -> None:
    """Frees what any FSDP2 module of this process has gathered, such as a teacher, so that all ranks gather it anew.

    A model's root stays gathered after a forward pass without gradients.
    """
    if registry := sys.modules.get("torch.distributed._composable_state"):
        for module in filter(_is_fsdp, list(registry._module_state_mapping)):
            module.reshard()


def _is_fsdp(module: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _uncompiled(module: nn.Module) -> nn.Module:
    return module._modules.get("_orig_mod") or module


def _public_name(name: str) -> str:
    """Leaves out what torch.compile and activation checkpointing add to the name of a parameter."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class Model:
    """A plain model, of which every worker has all. The Trainer sums its gradients after the backward pass."""

    uses_process_groups = False
    is_sharded = False
    shard, shards = 0, 1
    """Which part of the state this rank has, and how many different parts there are."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        saved = module.state_dict(keep_vars=True)  # FSDP2 puts the sharded parameters in place for this.
        self._keys = {_public_name(key): key for key in saved}
        self.parameters: list[Tensor] = list(module.parameters())
        self.names = {id(each): _public_name(name) for name, each in module.named_parameters()}
        """The name of each parameter, by its id."""
        local_parts = [self._checked_part(each) for each in (*self.parameters, *module.buffers())]
        devices = {each.device for each in local_parts}
        if len(devices) != 1:
            raise InvalidArgument(f"the model must be on one device, and is on {devices or 'none'}")
        self.device = devices.pop()
        if self.device.type not in ("cpu", "cuda"):
            raise InvalidArgument(f"tutti does not support tensors on {self.device}")
        self._buffer_names = [name for name, _ in module.named_buffers() if _public_name(name) in self._keys]

    def _checked_part(self, tensor: Tensor) -> Tensor:
        local, _ = self.local_part(tensor)
        if tensor.requires_grad:
            check_supported(local)
        return local

    def all_parameter_names(self) -> list[str]:
        """A tied parameter has several."""
        return [_public_name(name) for name, _ in self.module.named_parameters(remove_duplicate=False)]

    def buffers(self) -> list[Tensor]:
        """Returns the persistent buffers. The others are caches."""
        return [self.module.get_buffer(name) for name in self._buffer_names]

    def tensors(self) -> list[Tensor | None]:
        """Returns the parameters and buffers that the modules have now. It is many times faster than state_dict."""
        found: list[Tensor | None] = []
        waiting = [self.module]
        for module in waiting:
            found += *module._parameters.values(), *module._buffers.values()
            waiting += (each for each in module._modules.values() if each is not None)
        return found

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Returns the state_dict, and the caches that a new worker cannot make by itself."""
        return _with_keys(self.module.state_dict(keep_vars=True), _public_name), {}

    def load_state(self, saved: dict[str, Any]) -> None:
        """The caches need no loading, since they are filled in place."""
        self.module.load_state_dict(_with_keys(saved, lambda name: self._keys.get(name, name)))

    def local_part(self, tensor: Tensor) -> tuple[Tensor, Layout]:
        """Returns this rank's part of a tensor, outside of autograd."""
        return tensor.detach(), WHOLE

    def whole_of(self, local: Tensor, shape: tuple[int, ...], layout: Layout) -> Tensor:
        """It undoes local_part."""
        return local

    def local_shape(self, shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
        if layout.dim is None:
            return shape
        start, end = (self.offsets(shape, layout, each)[layout.dim] for each in (self.shard, self.shard + 1))
        return (*shape[: layout.dim], end - start, *shape[layout.dim + 1 :])

    def offsets(self, shape: tuple[int, ...], layout: Layout, shard: int) -> tuple[int, ...]:
        """Returns where a shard begins. As in torch.chunk, the last shards may be short or empty."""
        return tuple(
            min(shard * math.ceil(length / self.shards), length) if dim == layout.dim else 0
            for dim, length in enumerate(shape)
        )

    def begin_step(self) -> None:
        """All ranks call this before each attempt at a step."""

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        """Is the context of a micro-batch that is not the step's last."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(each, each.training) for each in self.module.modules()]
        self.module.eval()
        try:
            with torch.no_grad():
                yield
            reshard_all()
        finally:
            for each, mode in modes:
                each.training = mode

    def shard_group(self) -> dist.ProcessGroup | None:
        """Returns the ranks that gather the parameters together in each forward pass."""
        return None

    def restart(self) -> None:
        """Makes all ranks' wrappers call the same collectives from now on, whatever each has been through."""

    def recover_from_exception(self) -> bool:
        """Reports whether the model can go on after an exception in its forward or backward pass."""
        return True


def _with_keys(saved: dict[str, Any], rename: Any) -> dict[str, Any]:
    renamed = type(saved)((rename(key), value) for key, value in saved.items())
    if hasattr(saved, "_metadata"):
        vars(renamed)["_metadata"] = saved._metadata
    return renamed


class DDPModel(Model):
    """A model in DistributedDataParallel, of which every rank has all."""

    uses_process_groups = True

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        super().__init__(wrapper.module)
        self._wrapper: Any = wrapper
        self._attempts = 0  # since the last restart
        for is_used, what in (
            (wrapper.process_group is not dist.group.WORLD, "a process_group other than the default one"),
            (wrapper.parameters_to_ignore, "parameters that it ignores or reduces late"),
            (wrapper.mixed_precision, "its mixed_precision option: use torch.autocast"),
            (any(hook is quantized_hook for hook, _ in self.hooks), "quantized_hook: give the Trainer quantized"),
            (self._has_unusual_hook(), "a communication hook that is built in, or that has a state"),
        ):
            if is_used:
                raise InvalidArgument(f"a Trainer does not support DistributedDataParallel with {what}")

    def _has_unusual_hook(self) -> bool:
        name = self._wrapper._get_ddp_logging_data().get("comm_hook")
        is_built_in = name and not self.hooks and name != "trainers_hook"  # An earlier Trainer may have left that.
        return bool(is_built_in) or any(state is not None and state is not dist.group.WORLD for _, state in self.hooks)

    @property
    def hooks(self) -> list[tuple[Any, object]]:
        """The communication hooks and their states. A change takes effect at the next restart."""
        hooks: list[tuple[Any, object]] = self._wrapper._comm_hooks
        return hooks

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """DDP's constructor broadcasts the caches too, which may have spoiled those of a replacement."""
        saved, _ = super().state()
        return saved, {name: each for name, each in self.module.named_buffers() if name not in self._buffer_names}

    def begin_step(self) -> None:
        """Rebuilds the buckets ahead of the forward pass that would, so that it is known when DDP allocates them.

        That is due after the first backward pass, or with a static graph after the second.
        """
        if self._attempts in (1, 2) and not self._wrapper._has_rebuilt_buckets:
            with self._making_buckets():
                self._wrapper._has_rebuilt_buckets = self._wrapper.reducer._rebuild_buckets()
        self._attempts += 1

    def _making_buckets(self) -> contextlib.AbstractContextManager[None]:
        """Buckets of which the gradients are views stay in ordinary memory, or a forked child would share those."""
        is_shareable = self.device.type == "cpu" and not self._wrapper.gradient_as_bucket_view
        return shareable_buckets() if is_shareable else contextlib.nullcontext()

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        context: contextlib.AbstractContextManager[object] = self._wrapper.no_sync()
        return context

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The ranks' buffers are equal already. Without their broadcast, ranks may evaluate any number of batches."""
        self._wrapper.require_forward_param_sync = False
        with super().evaluating():
            yield

    def restart(self) -> None:
        """A reducer changes its buckets after its first backward pass, so every rank gets a new one."""
        wrapper = self._wrapper
        wrapper._remove_autograd_hooks()
        hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
        with self._making_buckets():
            wrapper.__setstate__(wrapper.__getstate__())
        self._attempts = 0
        wrapper._has_rebuilt_buckets = wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.require_forward_param_sync = True
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)


class ShardedModel(Model):
    """A model under fully_shard, on a mesh of all ranks. The mesh's last dimension has the shards."""

    uses_process_groups = is_sharded = True

    def __init__(self, module: nn.Module) -> None:
        self._root: Any = _uncompiled(module)
        if not _is_fsdp(self._root):
            raise InvalidArgument("a Trainer needs fully_shard on the whole model too, and supports no other DTensors")
        module.state_dict(keep_vars=True)
        sharded: list[Any] = [each for each in module.parameters() if is_dtensor(each)]
        meshes = {each.device_mesh for each in sharded}
        if len(meshes) != 1 or (mesh := meshes.pop()).size() != dist.get_world_size() or mesh.ndim > 2:
            raise InvalidArgument(
                "a Trainer needs all parameters on one mesh of all ranks, with one dimension or two. "
                "It does not support tensor, pipeline or expert parallelism."
            )
        self.mesh, self._layouts = mesh, dict[Any, Layout]()
        self.shard, self.shards = mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)
        super().__init__(module)
        if self.device.type != mesh.device_type:
            raise InvalidArgument(
                f"the model is on {self.device} and its mesh on {mesh.device_type}: "
                "a Trainer does not support offloading"
            )
        for parameter in self.parameters:
            if parameter.requires_grad and not is_dtensor(parameter):
                raise InvalidArgument(
                    f"fully_shard ignores {self.names[id(parameter)]}, so nothing would sum its gradients"
                )

    def local_part(self, tensor: Any) -> tuple[Tensor, Layout]:
        if not is_dtensor(tensor):
            return tensor.detach(), WHOLE
        if tensor.placements not in self._layouts:
            self._layouts[tensor.placements] = self._layout_of(tensor)
        return tensor._local_tensor.detach(), self._layouts[tensor.placements]

    def _layout_of(self, tensor: Any) -> Layout:
        layout = Layout(True, getattr(tensor.placements[-1], "dim", None))
        if tensor.device_mesh != self.mesh or list(map(repr, tensor.placements)) != list(
            map(repr, self._placements(layout))
        ):
            raise InvalidArgument(
                f"a Trainer supports the placements of FSDP2 and HSDP, "
                f"and not {tensor.placements} on {tensor.device_mesh}"
            )
        return layout

    def _placements(self, layout: Layout) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        return [Replicate()] * (self.mesh.ndim - 1) + [Replicate() if layout.dim is None else Shard(layout.dim)]

    def whole_of(self, local: Tensor, shape: tuple[int, ...], layout: Layout) -> Tensor:
        from torch.distributed.tensor import DTensor

        if not layout.is_dtensor:
            return local
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(local, self.mesh, self._placements(layout), shape=torch.Size(shape), stride=strides)

    def shard_group(self) -> dist.ProcessGroup | None:
        group: dist.ProcessGroup = self.mesh.get_group(self.mesh.ndim - 1)
        return group

    def parameter_groups(self) -> list[tuple[Any, Any]]:
        """Returns each group of parameters that FSDP2 gathers and reduces together, after a module that has it."""
        found: dict[int, tuple[Any, Any]] = {}
        for module in filter(_is_fsdp, list[Any](self.module.modules())):
            state = module._get_fsdp_state()
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            found |= {id(group): (module, group) for group in groups if group is not None}
        return list(found.values())

    def recover_from_exception(self) -> bool:
        """PyTorch 2.11 has no way to do that."""
        can_reset = hasattr(self._root, "reset_iter_state")
        if can_reset:
            self._root.reset_iter_state()
        return can_reset
