"""DistributedDataParallel on tutti. Only the back end's name differs from any other such script.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/python/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("tutti")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(1, 201):
    x = torch.randn(64, 8)
    loss = nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
