"""One-sided copies between the regions of linked agents, as docs/transfer.md describes. Sizes are in bytes.

agent = transfer.Agent()
cache = agent.register_cache("kv", layers)
request = agent.pull(cache, handle, transfer.Blocks(dst=free, src=filled), after=agent.start_link(handle.peer))
"""

from .._shareable import alloc
from ._agent import Agent
from ._handle import Handle, Layout
from ._lists import Blocks, Range
from ._region import Grant, Region
from ._reports import Event, Peer, Stats

__all__ = ["Agent", "Blocks", "Event", "Grant", "Handle", "Layout", "Peer", "Range", "Region", "Stats", "alloc"]
