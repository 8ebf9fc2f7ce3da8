"""Names for a script's functions and calls, which are the same in every process and survive edits of other lines."""

import functools
import inspect
import linecache
import traceback
from collections.abc import Callable
from types import CodeType


def name_of(*functions: Callable[..., object]) -> str:
    names = []
    for function in functions:
        while isinstance(function, functools.partial):
            function = function.func
        if inspect.isfunction(function) and function.__name__ == "<lambda>":
            line = linecache.getline(function.__code__.co_filename, function.__code__.co_firstlineno)
            names.append(f"the lambda in {line.strip()!r}")
        else:
            names.append(getattr(function, "__qualname__", type(function).__qualname__))
    return " with ".join(names)


class CallSites:
    """Tells apart the places from which a script calls its Trainer."""

    def __init__(self) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        self._outer: set[CodeType] = {frame.f_code for frame, _ in frames}

    def present(self) -> str:
        """Returns the text of the lines that are running, up to a function that was running when this was made."""
        lines = []
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals.get("__package__") != __package__:
                lines.append(linecache.getline(frame.f_code.co_filename, line))
                if frame.f_code in self._outer:
                    break
        return "".join(lines)
