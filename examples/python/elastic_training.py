"""Training that outlives its workers. Kill any of them while it runs.

tutti run -n 4 --elastic --respawn -- python examples/python/elastic_training.py [STEPS]
"""

import sys

import torch
from torch import nn
from tutti.elastic import JobOver
from tutti.torch import Sampler, Trainer

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
torch.set_num_threads(1)
x = torch.randn(10_000, 8, generator=torch.Generator().manual_seed(0))
y = x.sin().sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
sampler = Sampler(len(x), batch_size=256)

try:
    with Trainer(model, optimizer, sampler, on_change=lambda change: print(change, flush=True)) as trainer:
        while trainer.steps < steps:
            loss = trainer.step(lambda batch: nn.functional.mse_loss(model(x[batch]), y[batch]))
            if trainer.steps % 500 == 0:
                print(f"step {trainer.steps}: loss {loss:.4f}", flush=True)
except JobOver as error:  # this worker came, or woke from a pause, after the others had finished
    print(error)
