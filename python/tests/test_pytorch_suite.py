"""Runs the installed PyTorch's own distributed_test.py on 3 ranks, with tutti in Gloo's place.

Importing that suite changes PyTorch's global settings, so this file runs it as a script, in a process of its own:

    python test_pytorch_suite.py              # tutti, and Gloo only where tutti does not pass
    python test_pytorch_suite.py --both       # every test on both back ends, with the counts of each
    python test_pytorch_suite.py sparse recv  # only the tests whose names have one of these words
"""

import argparse
import importlib
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import types
import unittest
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

RANKS = 3
PATIENCE = 180
"""The seconds after which a test counts as hanging. The suite's own groups time out after 60."""

FEWEST_PASSES = 100
"""A little under what Gloo passes on the CPU, so that a suite that skips its tests cannot pass."""

REFUSED = "in PyTorch 2.11 and 2.13, dist.monitored_barrier refuses a group whose back end is not named gloo"
ONLY_FOR_GLOO = {
    "test_monitored_barrier_gloo": REFUSED,
    "test_monitored_barrier_gloo_subgroup": REFUSED,
    "test_monitored_barrier_failure_order": REFUSED,
    "test_monitored_barrier_wait_all_ranks": REFUSED,
    "test_monitored_barrier_gloo_rank_0_timeout": "it expects the words of Gloo's own monitored barrier",
    "test_ddp_logging_data_cpu": 'it expects the name of the back end, where PyTorch has "custom" for any plug-in',
}

ENVIRONMENT = {
    # The suite's decorators choose the tests when it is imported, so tutti gets all that Gloo gets.
    "BACKEND": "gloo",
    # A decorator looks only at the scheme. Each test gets a file of its own.
    "INIT_METHOD": "file://",
    "WORLD_SIZE": str(RANKS),
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "TUTTI_IFACE": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    # The suite turns on C++ stack traces, and finding their line numbers takes seconds.
    "TORCH_DISABLE_ADDR2LINE": "1",
    "TORCH_LOGS_FORMAT": "%(message)s",
}


def test_tutti_passes_wherever_gloo_does(device):
    if device != "cpu":
        pytest.skip("the suite's CUDA tests need a GPU for each rank")
    assert subprocess.run([sys.executable, __file__]).returncode == 0


class InPlaceOfGloo(str):
    """The name of a back end that also takes the branches that a test's body has for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


def import_suite():
    os.environ.update(ENVIRONMENT)
    # PyTorch's TestCase derives from expecttest's, which conda-forge lacks and of which this suite uses nothing.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    # Each rank would otherwise import these for itself.
    for name in "torch._dynamo", "torch._inductor.config", "torch.distributed.tensor", "tutti.torch":
        importlib.import_module(name)

    # The decorators that ask for GPUs skip a test only once its ranks have started, and their replacements spare
    # those processes. The tests of subgroups ask for 8 ranks to keep out of PyTorch's own CI, but need only 3.
    skip = unittest.skip("it needs GPUs")
    with mock.patch.multiple(
        "torch.testing._internal.common_distributed",
        skip_if_no_gpu=skip,
        skip_if_small_worldsize=lambda test: test,
        skip_if_lt_x_gpu=lambda _, allow_cpu=False: (lambda test: test) if allow_cpu else skip,
    ):
        suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    # A test checks the profiler's events only for the back ends in these lists.
    suite.PROFILING_SUPPORTED_BACKENDS.append("tutti")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("tutti")
    return suite


def run_rank(suite, backend, name, rank, directory, barrier):
    log = os.open(directory / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.environ.update(BACKEND=backend, TEMP_DIR=str(directory))
    suite.BACKEND = InPlaceOfGloo(backend)
    suite.INIT_METHOD = f"file://{directory}/second-store"

    class Test(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def _barrier(self, *_, **__):
            """Waits on an event, where the suite's own barrier polls files and gives up on a busy machine."""
            barrier.wait()

        def run_test(self, *arguments):
            assert suite.dist.get_backend() == backend
            super().run_test(*arguments)

    # A rank logs its failure before it sends it through this pipe, so nothing needs to read the other end.
    pipe, _other_end = multiprocessing.Pipe()
    Test._run(rank, name, str(directory / "store"), pipe)


def wait_for(ranks, skip_codes):
    """Returns the outcome as soon as it is known, since the other ranks may be waiting for one that has left."""
    waiting = {process.sentinel: process for process in ranks}
    while waiting:
        ended = multiprocessing.connection.wait(waiting, PATIENCE)
        if not ended:
            return "hung"
        for process in map(waiting.pop, ended):
            process.join()
            if process.exitcode in skip_codes:
                return "skipped"
            if process.exitcode != 0:
                return "failed" if process.exitcode > 0 else "crashed"
    return "passed"


def run_test(suite, backend, name):
    """Returns the outcome of a test, and what its ranks printed."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as path:
        directory = Path(path)
        (directory / "test_dir").mkdir()
        (directory / "log").touch()
        barrier = context.Barrier(RANKS)
        ranks = [
            context.Process(target=run_rank, args=(suite, backend, name, rank, directory, barrier))
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        try:
            outcome = wait_for(ranks, {skip.exit_code for skip in suite.TEST_SKIPS.values()})
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return outcome, (directory / "log").read_text(errors="replace")


def choose_tests(suite, words):
    tests = suite.DistributedTest._DistTestBase
    names = unittest.defaultTestLoader.getTestCaseNames(tests)
    names = [name for name in names if not getattr(getattr(tests, name), "__unittest_skip__", False)]
    return [name for name in names if not words or any(word in name for word in words)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--both", action="store_true")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    suite = import_suite()

    counts = {"tutti": Counter(), "gloo": Counter()}
    problems = []
    for name in choose_tests(suite, options.words):
        if name in ONLY_FOR_GLOO:
            ours, log = "only for Gloo", ""
        else:
            ours, log = run_test(suite, "tutti", name)
        counts["tutti"][ours] += 1
        settled = ours in ("passed", "only for Gloo")
        if settled and not options.both:
            continue
        theirs, _ = run_test(suite, "gloo", name)
        counts["gloo"][theirs] += 1
        if (ours, theirs) != ("passed", "passed"):
            print(f"{name}: tutti: {ours}; gloo: {theirs}", flush=True)
        if theirs == "passed" and not settled:
            print(log, flush=True)
            problems.append(f"{name} passes only on Gloo")

    for backend, outcomes in counts.items():
        print(f"{backend} with PyTorch {suite.torch.__version__}: {dict(outcomes)}")
    if not options.words and counts["tutti"]["passed"] < FEWEST_PASSES:
        problems.append(f"fewer than {FEWEST_PASSES} tests passed on tutti")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
