"""How a program comes by the adapter for its PyTorch. The package is copied without the one that it came with."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tutti
from tutti.torch import _build

DDP = Path(__file__).parents[2] / "examples" / "python" / "ddp.py"


@pytest.fixture
def run_ddp(tmp_path):
    package = tmp_path / "site" / "tutti"
    shutil.copytree(Path(tutti.__file__).parent, package, ignore=shutil.ignore_patterns("adapter-*"))
    paths = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))

    def run(ranks, **variables):
        environment = {**os.environ, "PYTHONPATH": paths, "XDG_CACHE_HOME": str(tmp_path / "a cache"), **variables}
        command = [package / "lib" / "tutti", "run", "-n", str(ranks), "--", sys.executable, DDP]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)

    return run


def test_ranks_that_start_together_build_it_once(run_ddp):
    first = run_ddp(3)
    assert "step 200" in first.stdout and first.stderr.count("is building one") == 1, first.stderr
    assert "step 200" in run_ddp(2, CXX="no-such-compiler").stdout


@pytest.mark.parametrize(
    "variables, words",
    [
        ({"CXX": "no-such-compiler"}, "without no-such-compiler. Install a C++20 compiler"),
        ({"CXX": "false"}, "false has failed to build one. Install a C++20 compiler"),
        ({"XDG_CACHE_HOME": os.devnull}, "Set XDG_CACHE_HOME"),
    ],
)
def test_an_error_says_what_to_do(run_ddp, variables, words):
    ended = run_ddp(1, **variables)
    assert ended.returncode == 1 and words in ended.stderr


def test_another_pytorch_gets_another_adapter(monkeypatch):
    own = _build._file_name()
    monkeypatch.setattr("torch.version.git_version", "another")
    assert _build._file_name() != own
