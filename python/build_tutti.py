"""The package's build back end. It needs Go, make and a C compiler, and no other Python package."""

import base64
import hashlib
import io
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

PACKAGE = Path("python/tutti")
PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["project"]
RELEASE = f"{PROJECT['name']}-{PROJECT['version']}"


def _compile(into: Path) -> None:
    if missing := [tool for tool in ("go", "make", os.environ.get("CC", "cc").split()[0]) if not shutil.which(tool)]:
        sys.exit(f"tutti is built from source, and needs {' and '.join(missing)} on the PATH")
    with tempfile.TemporaryDirectory() as built:
        subprocess.run(["make", "lib", f"BUILD={built}"], check=True)
        command = ["go", "build", "-buildvcs=false", "-trimpath", "-ldflags=-s", "-o", f"{built}/lib", "./cmd/tutti"]
        subprocess.run(command, check=True, env={**os.environ, "CGO_ENABLED": "0"})
        for name in "libtutti.so", "libtutti-core.so", "tutti":
            (into / name).unlink(missing_ok=True)  # a running program may have it mapped
            shutil.copy(Path(built, "lib", name), into)
        shutil.copytree(Path(built, "include"), into / "include", dirs_exist_ok=True)


def _add_adapter(package: Path) -> None:
    """Builds the adapter for the PyTorch that this Python has, if any. Without one it is built on first use."""
    # pip hides the environment's packages from a build through these variables.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONNOUSERSITE"}
    environment |= {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    program = "from tutti.torch._build import find_or_build; print(find_or_build())"
    built = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    if built.returncode:
        print("tutti is built without an adapter for PyTorch:", *built.stderr.splitlines()[-1:], file=sys.stderr)
    else:
        shutil.copy(built.stdout.splitlines()[-1], package / "lib")


def _metadata() -> bytes:
    lines = [
        "Metadata-Version: 2.4",
        f"Name: {PROJECT['name']}",
        f"Version: {PROJECT['version']}",
        f"Summary: {PROJECT['description']}",
        f"License-Expression: {PROJECT['license']}",
        "License-File: LICENSE",
        f"Requires-Python: {PROJECT['requires-python']}",
    ]
    for extra, needs in PROJECT["optional-dependencies"].items():
        lines += [f"Provides-Extra: {extra}", *(f'Requires-Dist: {need}; extra == "{extra}"' for need in needs)]
    return "\n".join([*lines, ""]).encode()


def _write_wheel(directory: str, files: dict[str, bytes]) -> str:
    tag, info = "py3-none-" + sysconfig.get_platform().replace("-", "_"), f"{RELEASE}.dist-info"
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in {"console_scripts": PROJECT["scripts"], **PROJECT["entry-points"]}.items()
    )
    files |= {
        f"{info}/METADATA": _metadata(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tutti\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        f"{info}/entry_points.txt": entry_points.encode(),
        f"{info}/licenses/LICENSE": Path("LICENSE").read_bytes(),
    }
    record = "".join(
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for name, data in files.items()
    )
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(path := Path(directory, f"{RELEASE}-{tag}.whl"), "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if Path(name).parent.name == "lib" else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path.name


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    with tempfile.TemporaryDirectory() as built:
        package = Path(built, "tutti")
        shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("lib", "__pycache__"))
        (package / "lib").mkdir()
        _compile(package / "lib")
        _add_adapter(package)
        paths = sorted(path for path in package.rglob("*") if path.is_file())
        files = {str(path.relative_to(built)): path.read_bytes() for path in paths}
    return _write_wheel(wheel_directory, files)


def build_editable(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    (PACKAGE / "lib").mkdir(exist_ok=True)
    _compile(PACKAGE / "lib")
    return _write_wheel(wheel_directory, {"tutti.pth": f"{PACKAGE.parent.absolute()}\n".encode()})


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Packs what git tracks."""
    with tarfile.open(path := Path(sdist_directory, f"{RELEASE}.tar.gz"), "w:gz") as archive:
        for name in subprocess.check_output(["git", "ls-files"], text=True).splitlines():
            archive.add(name, f"{RELEASE}/{name}")
        entry = tarfile.TarInfo(f"{RELEASE}/PKG-INFO")
        entry.size = len(_metadata())
        archive.addfile(entry, io.BytesIO(_metadata()))
    return path.name
