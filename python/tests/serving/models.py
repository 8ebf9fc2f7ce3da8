"""Models and prompts. The tiny models have random weights, no tokenizer, and the architectures of real ones."""

import random

import torch
import transformers

_WORDS = """the a river market engineer built opened crossed bridge city old new winter morning letter wrote found under
over garden ship captain doctor village mountain road because although quietly train station paper music king""".split()

_VOCABULARY = 256
_TINY = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # With smaller weights, the answer would hardly depend on the cache.
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def save_tiny(kind, directory):
    if kind == "mla":
        config = transformers.DeepseekV2Config(
            **_TINY, num_key_value_heads=4, q_lora_rank=None, kv_lora_rank=512, first_k_dense_replace=4
        )
    elif kind == "sliding":
        kinds = ["sliding_attention", "full_attention"] * 2
        config = transformers.Gemma3TextConfig(
            **_TINY, num_key_value_heads=2, head_dim=32, query_pre_attn_scalar=32, sliding_window=64, layer_types=kinds
        )
    else:
        heads = 1 if kind == "one_head" else 2
        config = transformers.MistralConfig(**_TINY, num_key_value_heads=heads, sliding_window=None)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)


def _prompts(vocabulary, count, seed):
    """Half of the prompts begin with one of four long prefixes."""
    draw = random.Random(seed)

    def some(least, most):
        return draw.choices(vocabulary, k=draw.randint(least, most))

    prefixes = [some(64, 130) for _ in range(4)]
    return [draw.choice(prefixes) + some(2, 40) if index % 2 else some(2, 150) for index in range(count)]


def texts(count):
    """Each word is one token of GPT-2."""
    return [" " + " ".join(words) for words in _prompts(_WORDS, count, 0)]


def token_lists(count, seed=0):
    return _prompts(range(1, _VOCABULARY), count, seed)


def tokens(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(1, _VOCABULARY), k=count)
