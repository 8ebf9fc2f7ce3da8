"""Trains with DDP on backend "nccl", and compares the losses with those of one process. It knows nothing of tutti."""

import copy

import torch
import torch.distributed as dist
from torch import nn


def train(model, part, parts):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(30):
        x = torch.randn(64, 256, generator=torch.Generator().manual_seed(step)).cuda()[part::parts]
        loss = nn.functional.mse_loss(model(x), x[:, :8].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.cuda.set_device(0)
dist.init_process_group(backend="nccl")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(256, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 8)).cuda()
shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
alone = train(copy.deepcopy(model), 0, 1)
together = train(shared, dist.get_rank(), dist.get_world_size())
dist.all_reduce(together, dist.ReduceOp.AVG)
torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-6)
dist.barrier()
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} ranks: loss {together[0]:.6f} to {together[-1]:.6f}, alone {alone[-1]:.6f}")
dist.destroy_process_group()
