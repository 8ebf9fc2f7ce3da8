"""Trains with DistributedDataParallel on Gloo, in three process groups one after the other."""

import os

import torch
import torch.distributed as dist
from torch import nn

for attempt in range(3):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1), process_group=dist.new_group())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(50):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
    weights = [None] * dist.get_world_size()
    dist.all_gather_object(weights, model.module.weight.tolist())
    assert weights == [weights[0]] * len(weights)
    print(f"attempt {attempt} on {len(weights)} ranks learned {model.module.weight.sum().item():.1f}")
    dist.destroy_process_group()

# Some programs have rank 0 ask to be the server. PyTorch then uses the launcher's.
rank = int(os.environ["RANK"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=rank == 0)
if rank == 0:
    store.set("from rank 0", "goodbye")
else:
    print(store.get("from rank 0").decode())
