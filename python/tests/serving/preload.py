"""Does once what would otherwise take each server many seconds."""

import gc
import importlib

from vllm import ModelRegistry

for name in (
    *(f"entrypoints.cli.{command}" for command in ("main", "serve", "benchmark.main", "openai", "run_batch", "launch")),
    "model_executor.layers.quantization.online.base",
    "v1.engine.core",
    "v1.worker.cpu_worker",
    "v1.worker.cpu.standalone_model_runner",
):
    importlib.import_module(f"vllm.{name}")
importlib.import_module("tutti.vllm")

# vLLM would start another Python to inspect each of these.
for module, name in {
    "gpt2": "GPT2LMHeadModel",
    "mistral": "MistralForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
}.items():
    ModelRegistry.register_model(name, getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name))

gc.freeze()  # A collection in a forked process would copy every page.
