"""A directory of checkpoints, which are written in the background and appear whole or not at all."""

import logging
import os
import re
import shutil
from concurrent.futures import Future
from pathlib import Path

from ..._comm import Comm
from ..._errors import InvalidArgument
from ..._ops import barrier
from .background import Background
from .messages import gather_objects
from .state import Image, State

log = logging.getLogger("tutti")


class Checkpoints:
    """A checkpoint is written in a hidden directory, which becomes step-N once it has all shards."""

    def __init__(self, directory: str | os.PathLike[str], every: int | None, keep: int | None, state: State) -> None:
        from . import dcp  # It takes a second to import.

        for name, value in ("checkpoint_every", every), ("keep_checkpoints", keep):
            if value is not None and value < 1:
                raise InvalidArgument(f"{name} is {value}")
        if "://" in os.fspath(directory):
            raise InvalidArgument(
                f"checkpoint_dir is {directory}, and must be a directory that all workers have mounted"
            )
        self.directory, self._every = Path(directory).expanduser().absolute(), every
        self._keep, self._state, self._dcp = keep, state, dcp
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgument(f"cannot make the checkpoint_dir: {error}") from None
        if not os.access(self.directory, os.W_OK):
            raise InvalidArgument(f"cannot write in the checkpoint_dir, {self.directory}")
        self._background = Background("tutti checkpoints")
        self._writing: Future[None] | None = None
        self.failure: BaseException | None = None
        """What went wrong in this worker's last write."""

    def check_is_shared(self, comm: Comm, random: int) -> None:
        """Shards that lie in different directories would never make a checkpoint. All ranks give the same number."""
        probe = self.directory / f".probe.{random:x}"
        if comm.rank == 0:
            probe.touch()
        try:
            comm.do(barrier())
            sees_probe = gather_objects(comm, probe.exists())
        finally:
            if comm.rank == 0:
                probe.unlink()
        if not all(sees_probe):
            count = sees_probe.count(False)
            raise InvalidArgument(f"{count} ranks do not share the checkpoint_dir, {self.directory}, with the others")

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step}"

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, from the oldest."""
        found = (re.fullmatch(r"step-(0|[1-9][0-9]*)", name) for name in os.listdir(self.directory))
        return sorted(int(match[1]) for match in found if match)

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def lacks(self, step: int) -> bool:
        return step > 0 and not self.path(step).exists()

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def load(self, step: int) -> None:
        self._dcp.load(self.path(step), self._state)

    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def begin(self, step: int, attempt: int, shards: dict[int, Image]) -> None:
        """Copies some shards of a checkpoint, and writes them in the background.

        All workers give the same random number as the attempt, and none of them is still writing an earlier checkpoint.
        """
        unfinished = self.directory / f".step-{step}.{attempt:x}"
        copies = {shard: image.copied_to_host() for shard, image in shards.items()}
        self.failure = None
        self._writing = self._background.submit(lambda: self._write(step, copies, unfinished))

    def _write(self, step: int, shards: dict[int, Image], unfinished: Path) -> None:
        try:
            if 0 in shards:
                for stale in set(self.directory.glob(".step-*")) - {unfinished}:
                    shutil.rmtree(stale, ignore_errors=True)
            for shard, image in shards.items():
                unfinished.mkdir(exist_ok=True)
                self._dcp.write_shard(unfinished, image, shard, self._state.model)
            if shards:
                self._complete(step, unfinished)
        except Exception as error:
            self.failure = error
            shutil.rmtree(unfinished, ignore_errors=True)
            log.warning("tutti: cannot write the checkpoint %s, and the earlier ones stay: %s", self.path(step), error)

    def _complete(self, step: int, unfinished: Path) -> None:
        """Does nothing unless this worker is the first to find all shards."""
        if not self._dcp.has_all_shards(unfinished, self._state.model.shards):
            return
        try:
            (unfinished / "claimed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return
        self._dcp.write_metadata(unfinished, self._state.model.shards)
        _sync(unfinished)
        if self.path(step).exists():  # A step that has been redone gives the same state.
            shutil.rmtree(unfinished)
            return
        unfinished.rename(self.path(step))
        _sync(self.directory)
        (self.path(step) / "claimed").rmdir()
        for old in self.steps()[: -self._keep] if self._keep else ():
            shutil.rmtree(self.path(old).rename(self.directory / f".step-{old}.removed"))

    def close(self) -> None:
        self._background.close()


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
