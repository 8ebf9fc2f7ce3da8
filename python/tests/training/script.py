"""An ordinary training script with places to die in, and the same training in plain PyTorch."""

import os
import signal
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, TensorDataset
from tutti.torch import Sampler, Trainer
from tutti.torch._training import mirror, replicas

SAMPLES, BATCH = 100, 22


def samples():
    x = torch.randn(SAMPLES, 7, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return x, x[:, :3].sin()


def new_model(device, is_noisy=False):
    """No size divides evenly by 4, and the last layer leaves one of 4 ranks with an empty shard."""
    torch.manual_seed(0)
    noise = [nn.BatchNorm1d(13), nn.Dropout(0.2)] if is_noisy else []
    layers = nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 13), *noise, nn.Tanh(), nn.Linear(13, 3)
    return nn.Sequential(*layers).to(device, torch.float64)


def wrapped(model, kind, device, **options):
    if kind == "plain":
        return model
    dist.init_process_group("tutti")
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001)
    size = dist.get_world_size()
    shape, names = ((2, size // 2), ("replicate", "shard")) if kind == "hsdp" else ((size,), ("shard",))
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    for module in (each for each in model if isinstance(each, nn.Linear)):
        fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh)


def weights_of(model):
    state = getattr(model, "module", model).state_dict()
    return {name: getattr(each, "full_tensor", each.detach)().cpu() for name, each in state.items()}


def new_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)


def reference(device, steps, loss_of=None):
    """Trains in one process, with no Trainer."""
    model, (x, y) = new_model(device), (each.to(device) for each in samples())
    optimizer, scheduler = new_optimizer(model)
    for step in range(steps):
        batch = Sampler(SAMPLES, BATCH).share(step)
        optimizer.zero_grad()
        (
            loss_of(model, x[batch], y[batch]) if loss_of else nn.functional.mse_loss(model(x[batch]), y[batch])
        ).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return weights_of(model)


def environment():
    """It has the command that came with the package."""
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def pause():
    time.sleep(600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Script:
    """events maps a place, a step and a rank to what that rank does there, once. A list of them means deaths."""

    once: object
    kind: str
    device: str
    steps: int = 12
    events: object = ()
    is_noisy: bool = False
    """It adds dropout, running statistics and 16-bit compute, with which results depend on the number of ranks."""
    has_loader: bool = False
    options: dict = field(default_factory=dict)

    def __call__(self, _=None):
        self.trainer = None
        policy = (
            {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)} if self.is_noisy else {}
        )
        inner = new_model(self.device, self.is_noisy)
        if self.is_noisy:
            inner.float()
        model = wrapped(inner, self.kind, self.device, **policy)
        optimizer, scheduler = new_optimizer(model)
        self._add_places(inner, optimizer)
        x, y = (each.to(next(model.parameters()).dtype) for each in samples())
        data = Sampler(SAMPLES, BATCH)
        if self.has_loader:
            data = DataLoader(TensorDataset(x, y), batch_sampler=data, num_workers=1, multiprocessing_context="fork")

        def loss_of(batch):
            inputs, targets = batch if self.has_loader else (x[batch], y[batch])
            return nn.functional.mse_loss(model(inputs.to(self.device)).to(y.dtype), targets.to(self.device))

        def apply():
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            self.at("clipping")
            optimizer.step()

        def squared_error(rank, size):
            self.at("evaluation")
            error = model(x[rank::size].to(self.device)) - y[rank::size].to(self.device)
            return {"sum": error.double().square().sum(), "count": error.numel()}

        history, changes = {}, []
        with Trainer(
            model, optimizer, data, also=[scheduler], on_change=changes.append, **self.options
        ) as self.trainer:
            first = self.trainer.steps
            while self.trainer.steps < self.steps:
                loss, error = self.trainer.step(loss_of, apply), None
                self.at("between")
                if self.trainer.steps % 4 == 0:
                    error = self.trainer.evaluate(squared_error)
                scheduler.step()
                history[self.trainer.steps] = loss, error
            self.at("end")
        return {"weights": weights_of(model), "history": history, "changes": changes, "first": first}

    def at(self, place):
        if self.trainer:
            event = place, self.trainer.steps, self.trainer.rank
            if event in self.events and self.once(event):
                self.events[event]() if isinstance(self.events, dict) else die()

    def _add_places(self, model, optimizer):
        def after_middle_layer(_, __, output):
            if output.requires_grad:
                self.at("forward")
                output.register_hook(lambda _: self.at("backward"))

        def before(owner, method, place):
            original = getattr(owner, method)
            setattr(owner, method, lambda *arguments: (self.at(place), original(*arguments))[1])

        model[1].register_forward_hook(after_middle_layer)
        optimizer.register_step_post_hook(lambda *_: self.at("optimizer"))
        before(mirror.Mirror, "_hold", "copy")
        before(replicas.Replica, "restore", "recovery")
        before(replicas.Shard, "restore", "recovery")


if __name__ == "__main__":
    directory, kind, device = Path(sys.argv[1]), *sys.argv[2:4]
    deaths = [("forward", 2, 0), ("optimizer", 7, 1)] if sys.argv[4:] else []

    def once(event):
        is_first = not (directory / str(event)).exists()
        (directory / str(event)).touch()
        return is_first

    torch.save(Script(once, kind, device, events=deaths)()["weights"], directory / f"weights {os.getpid()}")
