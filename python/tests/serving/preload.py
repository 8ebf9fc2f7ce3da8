"""What each server would otherwise take many seconds to import."""

import importlib

for name in (
    *(f"entrypoints.cli.{command}" for command in ("main", "serve", "benchmark.main", "openai", "run_batch", "launch")),
    "v1.engine.core",
    "v1.worker.cpu_worker",
    "v1.worker.cpu.standalone_model_runner",
    *(f"model_executor.models.{model}" for model in ("gpt2", "qwen2", "deepseek_v2")),
):
    importlib.import_module(f"vllm.{name}")
importlib.import_module("tutti.vllm")
