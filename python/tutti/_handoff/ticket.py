"""The ticket, which goes from the prefill engine to the decode engine as a request's kv_transfer_params.

It has the keys of vLLM's NixlConnector and no others, so that any proxy for that one carries it whole.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from .._library import number
from .manifest import Refused
from .worker import Tables

_HALF = 32  # The characters in each half of a grant's name.


def _seal(prompt: bytes, blocks: Tables) -> str:
    return hashlib.sha256(json.dumps(blocks).encode() + prompt).hexdigest()[:_HALF]


def grant_name(prompt: bytes, blocks: Tables) -> str:
    """Returns a name that nobody can guess, and that ties the grant to a prompt and to the order of its blocks.

    So neither a mix-up in a proxy nor a ticket that a client has made up can put the wrong keys in a cache.
    """
    return secrets.token_hex(_HALF // 2) + _seal(prompt, blocks)


@dataclass(frozen=True)
class Ticket:
    engine: str
    address: str
    """Of the agent of the prefill engine's scheduler."""
    grant: str
    blocks: Tables
    """They hold all tokens of the prompt but the last, which the decode engine computes for the sake of its logits."""

    def is_for(self, prompt: bytes) -> bool:
        return self.grant[_HALF:] == _seal(prompt, self.blocks)

    def params(self, request: str, tokens: int, ranks: int) -> dict[str, Any]:
        host, _, port = self.address.rpartition(":")
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self.engine,
            "remote_host": host,
            "remote_port": int(port),
            "remote_request_id": f"{request}/{self.grant}",
            "remote_num_tokens": tokens,
            "remote_block_ids": self.blocks,
            "tp_size": ranks,
        }

    @classmethod
    def parse(cls, params: dict[str, Any]) -> "Ticket":
        """Takes what a client may have sent, and so trusts none of it."""

        def get(key: str, kind: type) -> Any:
            value = params.get(key)
            if isinstance(value, float) and value.is_integer():  # Protobuf's Struct has no integers.
                value = int(value)
            if type(value) is not kind or isinstance(value, str) and not value.isprintable():
                raise Refused(
                    f"kv_transfer_params has {key}={value!r:.80}, where the prefill engine's has a {kind.__name__}"
                )
            return value

        engine, host, port = get("remote_engine_id", str), get("remote_host", str), get("remote_port", int)
        grant = get("remote_request_id", str).rpartition("/")[2]
        if not re.fullmatch(f"[0-9a-f]{{{2 * _HALF}}}", grant):
            raise Refused("the remote_request_id in kv_transfer_params is not from tutti's connector")
        try:
            blocks = [[number(int(block), "block") for block in table] for table in get("remote_block_ids", list)]
        except (TypeError, ValueError, OverflowError):
            raise Refused("the remote_block_ids in kv_transfer_params are not lists of block numbers") from None
        return cls(engine, f"{host}:{port}", grant, blocks)
