"""What the keys and values of a request's prompt depend on."""

import array
import json

import torch
from vllm.v1.request import Request


def prompt_bytes(request: Request) -> bytes:
    """Returns bytes that are the same for two requests only if their prompts give the same cache."""
    adapter = request.lora_request and request.lora_request.lora_name
    media = [(each.identifier, each.mm_position.offset) for each in request.mm_features or ()]
    described = json.dumps([request.num_prompt_tokens, adapter, media]).encode()
    tokens = array.array("q", request.prompt_token_ids or ()).tobytes()
    embeddings = request.prompt_embeds
    if embeddings is None:
        return described + tokens
    return described + tokens + bytes(embeddings.contiguous().view(torch.uint8).numpy())
