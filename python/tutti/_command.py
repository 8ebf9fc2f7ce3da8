import os
import sys

from ._library import PROGRAMS


def main() -> None:
    """Becomes the command tutti, which the wheel carries."""
    os.execv(PROGRAMS / "tutti", ["tutti", *sys.argv[1:]])
