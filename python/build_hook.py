"""The hatchling hook that compiles tutti/lib: the C library, the command and the adapter for PyTorch."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = Path("python/tutti")  # A build runs in the root of the checkout.


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The library is called through ctypes, so one wheel serves every Python on its platform.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["pure_python"] = False

        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        if version == "editable":
            _compile(SOURCE / "lib", scratch)
            return

        # The adapter is built by the package's own code, which is imported from this copy with its new library.
        package = scratch / "tutti"
        shutil.copytree(SOURCE, package, ignore=shutil.ignore_patterns("lib", "__pycache__"))
        _compile(package / "lib", scratch)
        _add_adapter(package)
        build_data["force_include"][str(package / "lib")] = "tutti/lib"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _compile(destination: Path, scratch: Path) -> None:
    tools = "go", "make", os.environ.get("CC", "cc").split()[0]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        sys.exit(f"tutti is built from source, and needs {' and '.join(missing)} on the PATH")
    subprocess.run(["make", "python", f"BUILD={scratch / 'build'}", f"PYTHON_LIB={destination}"], check=True)


def _add_adapter(package: Path) -> None:
    """Builds the adapter for the PyTorch that this Python has, if any. Otherwise the adapter is built on first use."""
    # pip isolates a build by setting PYTHONPATH and PYTHONNOUSERSITE. Without those, the child sees PyTorch again.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONNOUSERSITE"}
    environment |= {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    program = "from tutti.torch._build import find_or_build; print(find_or_build())"
    built = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if built.returncode:
        print("tutti is built without an adapter for PyTorch:", *built.stderr.splitlines()[-1:], file=sys.stderr)
    else:
        shutil.copy(built.stdout.splitlines()[-1], package / "lib")
