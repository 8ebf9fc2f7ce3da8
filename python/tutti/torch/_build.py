"""Builds the C++ adapter for the running PyTorch and Python, whose interfaces change with each release."""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from .._errors import Error
from .._library import PROGRAMS

SOURCES = Path(__file__).with_name("adapter")
HEADERS = PROGRAMS / "include"

_REMEDY = (
    "Install a C++20 compiler and Python's headers (on Debian, g++ and python3-dev), or name a compiler in CXX. "
    "Or install a wheel of tutti that was built where the same PyTorch and Python were present."
)


def find_or_build() -> Path:
    """Returns the adapter that came with the package, or else that in the cache, which it builds if need be."""
    name = _file_name()
    if (PROGRAMS / name).exists():
        return PROGRAMS / name
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tutti", name)
    if not cached.exists():
        try:
            _build_once(cached)
        except OSError as error:
            raise Error(f"tutti cannot keep its adapter for PyTorch: {error}. Set XDG_CACHE_HOME.") from None
    return cached


def _file_name() -> str:
    digest = hashlib.sha256(f"{torch.version.git_version} {torch.version.cuda}".encode())
    for path in [Path(__file__), *sorted(SOURCES.iterdir()), *sorted(HEADERS.iterdir())]:
        digest.update(path.read_bytes())
    return f"adapter-torch{torch.__version__}-{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def _build_once(target: Path) -> None:
    """Of the ranks that start together one builds, and the others wait. The lock ends with its process."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        with contextlib.suppress(OSError):  # On a file system that has no locks, each rank builds its own.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            built = Path(scratch, target.name)
            _compile(built)
            built.replace(target)


def _compiler_flags() -> list[str]:
    from torch.utils import cpp_extension  # It takes a while to import.

    includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    return ["-std=c++20", "-DNDEBUG", f"-iquote{HEADERS}", *(f"-isystem{path}" for path in includes)]


def _compile(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    needs = f"tutti has no adapter for PyTorch {torch.__version__}"
    if not shutil.which(compiler[0]):
        raise Error(f"{needs}, and cannot build one without {compiler[0]}. {_REMEDY}")
    print(f"{needs}, and is building one. That takes about a minute, once.", file=sys.stderr, flush=True)
    command = [
        *compiler,
        *_compiler_flags(),
        *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-s"),
        *(str(SOURCES / "module.cpp"), "-o", str(target)),
        *(f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_python", "-ltorch_cpu", "-lc10", "-ldl"),
    ]
    built = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if built.returncode:
        raise Error(f"{built.stderr[:4000]}\n{needs}, and {compiler[0]} has failed to build one. {_REMEDY}")
