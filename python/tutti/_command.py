"""The console script tutti."""

import os
import sys

from ._library import PROGRAMS


def main() -> None:
    """Replaces this process with the tutti executable that the package contains."""
    os.execv(PROGRAMS / "tutti", ["tutti", *sys.argv[1:]])
