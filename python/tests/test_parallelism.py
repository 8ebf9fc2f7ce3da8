"""Each of PyTorch's kinds of parallelism trains on tutti as it does on Gloo. Gloo's run is always on the CPU.

The weights are float32, since FSDP2 asks for an average only of that and bfloat16. The optimizer is SGD, since Adam
would hide gradients that are wrong by a factor.
"""

import functools
import os

import pytest
import torch
import torch._dynamo  # Each rank's optimizer would otherwise import it, which takes seconds.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

STEPS = range(4)

# The two back ends sum in different orders, and a GPU rounds differently from a CPU.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture
def on_both(processes, tmp_path, device):
    """Runs a function of the rank and the device on each back end, and compares what the ranks return."""

    def run_on(backend, device, count, function):
        directory = tmp_path / f"{backend}-{function.__name__}"
        directory.mkdir()

        def rank_main(rank):
            if device == "cpu":
                # PyTorch would otherwise start CUDA in each rank of a machine that has a GPU.
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            else:
                torch.cuda.set_device(0)
            torch.set_num_threads(1)
            dist.init_process_group(backend, init_method=f"file://{directory}/store", rank=rank, world_size=count)
            torch.save(function(rank, device), directory / f"rank-{rank}")
            # Gloo can fail a rank whose peer leaves early.
            dist.barrier()
            dist.destroy_process_group()

        processes(count, rank_main)
        return [torch.load(directory / f"rank-{rank}", "cpu") for rank in range(count)]

    def run(count, function):
        expected = run_on("gloo", "cpu", count, function)
        actual = run_on("tutti", device, count, function)
        assert_close(actual, expected)
        return actual

    return run


def new_model(seed, device):
    """Has three blocks. Its weights are drawn on the CPU, and their shapes make FSDP2 pad for both 2 and 3 shards."""
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 8)) for _ in range(3)]
    return nn.Sequential(*blocks).to(device)


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def whole_batch(step, device):
    x = torch.randn(24, 8, generator=torch.Generator().manual_seed(step))
    return x.to(device), x.flip(1).sin().to(device)


def own_share(step, device):
    return [each.chunk(dist.get_world_size())[dist.get_rank()] for each in whole_batch(step, device)]


def train(model, optimizer, batch_of, device, steps=STEPS):
    losses = []
    for step in steps:
        x, y = batch_of(step, device)
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


@torch.no_grad()
def weights_of(model):
    return {
        name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).clone()
        for name, weight in model.named_parameters()
    }


def outcome_of_training(model, batch_of, device):
    losses = train(model, new_optimizer(model), batch_of, device)
    return {"losses": losses, "weights": weights_of(model)}


def sharded_model(seed, mesh):
    model = new_model(seed, mesh.device_type)
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    return model


def test_ddp(on_both):
    def ddp(rank, device):
        # Each rank starts from weights of its own, which DDP replaces. The small cap makes several buckets.
        model = nn.parallel.DistributedDataParallel(new_model(rank, device), bucket_cap_mb=0.001)
        return outcome_of_training(model, own_share, device)

    on_both(3, ddp)


def test_fsdp2(on_both):
    def fsdp2(_, device):
        return outcome_of_training(sharded_model(0, init_device_mesh(device, (3,))), own_share, device)

    on_both(3, fsdp2)


def test_hsdp(on_both):
    def hsdp(_, device):
        mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
        return outcome_of_training(sharded_model(0, mesh), own_share, device)

    on_both(4, hsdp)


def test_tensor_parallelism(on_both):
    def tensor_parallel(rank, device):
        # Rank 0 scatters its weights. Activations are sharded between the blocks, as in sequence parallelism, so that
        # a step has all_gather and reduce_scatter as well as all_reduce.
        model, mesh = new_model(rank, device), init_device_mesh(device, (3,))
        layouts = Replicate(), Shard(0), Shard(0), Replicate()
        for i, block in enumerate(model):
            plan = {"0": ColwiseParallel(input_layouts=layouts[i]), "2": RowwiseParallel(output_layouts=layouts[i + 1])}
            parallelize_module(block, mesh, plan)
        return outcome_of_training(model, whole_batch, device)

    on_both(3, tensor_parallel)


@pytest.mark.parametrize("schedule_class", [ScheduleGPipe, Schedule1F1B])
def test_pipeline_parallelism(on_both, schedule_class):
    def pipeline(rank, device):
        block = new_model(0, device)[rank]
        stage = PipelineStage(block, stage_index=rank, num_stages=3, device=block[0].weight.device)
        schedule = schedule_class(stage, n_microbatches=4, loss_fn=mse_loss)
        optimizer, losses = new_optimizer(block), []
        for step in STEPS:
            x, y = whole_batch(step, device)
            optimizer.zero_grad()
            if stage.is_first:
                schedule.step(x)
            elif stage.is_last:
                of_microbatches = []
                schedule.step(target=y, losses=of_microbatches)
                losses.append(torch.stack(of_microbatches).detach())
            else:
                schedule.step()
            optimizer.step()
        return {"losses": losses, "weights": weights_of(block)}

    on_both(3, pipeline)


def test_a_checkpoint_that_is_saved_during_training_resumes_on_fewer_ranks(on_both, tmp_path):
    def state_of(model, optimizer):
        model_state, optimizer_state = get_state_dict(model, optimizer)
        return {"model": model_state, "optimizer": optimizer_state}

    def save(_, device):
        model = sharded_model(0, init_device_mesh(device, (3,)))
        optimizer = new_optimizer(model)
        # The thread that saves needs a group of its own, or ranks would order its calls and training's differently.
        group = dist.new_group()
        losses = train(model, optimizer, own_share, device, STEPS[:2])
        saved = weights_of(model)
        path = tmp_path / dist.get_backend()
        saving = dcp.async_save(state_of(model, optimizer), checkpoint_id=path, process_group=group)
        losses += train(model, optimizer, own_share, device, STEPS[2:])
        saving.result()
        return {"losses": losses, "saved": saved, "weights": weights_of(model)}

    def resume(_, device):
        model = sharded_model(1, init_device_mesh(device, (2,)))
        optimizer = new_optimizer(model)
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path / dist.get_backend())
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        loaded = weights_of(model)
        losses = train(model, optimizer, own_share, device, STEPS[2:])
        return {"losses": losses, "loaded": loaded, "weights": weights_of(model)}

    undisturbed = on_both(3, save)[0]
    for resumed in on_both(2, resume):
        assert_close(resumed["loaded"], undisturbed["saved"], rtol=0, atol=0)
        assert_close(resumed["weights"], undisturbed["weights"])
