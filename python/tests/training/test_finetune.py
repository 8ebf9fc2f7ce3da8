"""The example that fine-tunes a language model, on a tiny one that the test makes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import script
import torch

ROOT = Path(__file__).parents[3]


def test_the_example_learns_through_a_kill_and_saves_a_model(tmp_path):
    if os.environ.get("FAIL_ON_SKIP"):
        import transformers
    else:
        transformers = pytest.importorskip("transformers")
    vocabulary = {each: number for number, each in enumerate(["<|endoftext|>", "Ġ", *map(chr, range(33, 127))])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(vocab_size=len(vocabulary), n_embd=32, n_layer=2, n_head=2, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text").write_text("".join(f"{n} and {n} make {2 * n}\n" for n in range(200)))

    def tune(output, kills):
        worker = ["sh", "-c", 'echo process $$; exec "$@"', "sh", sys.executable, ROOT / "examples/python/finetune.py"]
        options = [tmp_path / "text", "--model", tmp_path / "tiny", "--output", output]
        environment = script.environment() | {"HF_HUB_OFFLINE": "1", "TUTTI_REPRODUCIBLE": "1"}
        command = ["tutti", "run", "-n", "2", "--elastic", "--respawn", "--", *worker, *options]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
            lines = []
            for line in job.stdout:
                lines.append(line)
                if kills and "step 3:" in line:
                    os.kill(int(next(each for each in lines if "[0] process" in each).split()[-1]), signal.SIGKILL)
        assert job.returncode == 0 and sum("process" in each for each in lines) == 2 + kills
        held_out = [float(line.split()[-1]) for line in lines if "held out" in line]
        assert held_out[-1] < held_out[0]
        return transformers.GPT2LMHeadModel.from_pretrained(output / "model").state_dict()

    torch.testing.assert_close(tune(tmp_path / "killed", 1), tune(tmp_path / "calm", 0), rtol=0, atol=0)
