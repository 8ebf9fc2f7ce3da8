"""Fine-tunes a Hugging Face language model on the lines of a text file, under FSDP2. Kill any rank while it runs.

pip install transformers
tutti run -n 2 --elastic --respawn -- python examples/python/finetune.py README.md --output /tmp/tuned
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from tutti.elastic import JobOver
from tutti.torch import Sampler, Trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="a UTF-8 file, each line of which is a sample")
parser.add_argument("--output", type=Path, required=True, help="a directory for the checkpoints and the tuned model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or directory")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=8, help="lines in a step, over all ranks")
options = parser.parse_args()

lines: Any = [line.strip() for line in options.text.read_text("utf-8-sig").splitlines() if line.strip()]
if len(lines) < 16:
    parser.error(f"{options.text} has {len(lines)} lines, and needs at least 16")
held_out, lines = lines[:8], lines[8:]

# A spare runs the script as far as init_process_group, so whatever needs no rank comes first.
torch.manual_seed(0)
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()


def encode(texts: list[str]) -> dict[str, torch.Tensor]:
    texts = [text + tokenizer.eos_token for text in texts]
    batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def loss_of(batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss is a mean over tokens, so its weight is their number."""
    loss = model(**{name: each.to(device) for name, each in batch.items()}, use_cache=False).loss
    return loss, (batch["labels"][:, 1:] != -100).sum()


def held_out_loss(rank: int, size: int) -> tuple[float, int]:
    """Under FSDP2 every rank must run as many forward passes as the others, even if it has no lines."""
    own = held_out[rank::size]
    loss, tokens = loss_of(encode(own or held_out[:1]))
    return (loss.item() * int(tokens), int(tokens)) if own else (0.0, 0)


def train() -> None:
    dist.init_process_group("tutti")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, reduce_dtype=torch.float32)
    layers = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    for module in *layers, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=5)
    loader = DataLoader(
        lines,
        batch_sampler=Sampler(len(lines), options.batch_size),
        collate_fn=encode,
        num_workers=1,
        multiprocessing_context="fork",
    )

    def apply() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    with Trainer(
        model,
        optimizer,
        loader,
        also=[scheduler],
        checkpoint_dir=options.output / "checkpoints",
        checkpoint_every=20,
        keep_checkpoints=2,
    ) as trainer:
        while trainer.steps < options.steps:
            report = f"loss {trainer.step(loss_of, apply):.4f}"
            scheduler.step()
            if trainer.steps % 10 == 0:
                total, tokens = trainer.evaluate(held_out_loss)
                report += f", held out {total / tokens:.4f}"
            if trainer.is_writer:
                print(f"step {trainer.steps}: {report}")

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    if dist.get_rank() == 0:
        model.save_pretrained(options.output / "model", state_dict=weights)
        tokenizer.save_pretrained(options.output / "model")
    dist.destroy_process_group()


try:
    train()
except JobOver as error:  # This process came, or woke from a pause, after the others had finished.
    print(error)
