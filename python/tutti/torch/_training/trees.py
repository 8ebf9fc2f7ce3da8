"""Nested dictionaries, lists and tuples."""

import copy
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """Copies nested dictionaries, lists and tuples, and puts the function's result in place of everything else."""
    if isinstance(node, dict):
        mapped = copy.copy(node)  # That keeps its class and its attributes.
        for key, value in node.items():
            mapped[key] = map_leaves(function, value, (*path, key))
        return mapped
    if type(node) in (list, tuple):
        return type(node)([map_leaves(function, value, (*path, index)) for index, value in enumerate(node)])
    return function(path, node)


def leaves(tree: Any) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    map_leaves(lambda path, leaf: found.append((path, leaf)), tree)
    return found
