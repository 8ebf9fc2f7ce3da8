"""A platform plugin with which vLLM's own wheel serves on any CPU. Put its parent directory on PYTHONPATH.

That wheel has kernels only for CUDA, and a build for x86 CPUs needs a Triton that no registry has. So this plugin
gives vLLM's CPU back end the few kernels that greedy decoding needs, in plain PyTorch. The server, the scheduler, the
model runner, the models and the cache's layout are all vLLM's.
"""

import importlib

_MODELS = {
    "gpt2": "GPT2LMHeadModel",
    "mistral": "MistralForCausalLM",
    "gemma3": "Gemma3ForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
}


def platform_name():
    return "portable_cpu.platform.PortableCpuPlatform"


def register_models():
    """Imports the models of the tests. vLLM would otherwise start another Python to inspect each."""
    from vllm import ModelRegistry

    for module, name in _MODELS.items():
        ModelRegistry.register_model(
            name, getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name)
        )
