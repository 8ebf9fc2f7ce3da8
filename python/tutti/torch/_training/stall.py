"""What the survivors do while a rank is missing: they wait, write a checkpoint from memory, and give up."""

import logging
import time

from ..._comm import Comm
from ..._errors import Timeout
from . import recovery
from .checkpoints import Checkpoints
from .job import Stopped
from .replicas import Replica
from .roster import IDLE_SECONDS, WARNING_SECONDS

log = logging.getLogger("tutti")

CHECKPOINT_SECONDS = 10
"""The survivors write a checkpoint once they have waited this long."""


class NoReplacement(Timeout):
    pass


class Stall:
    """The time from a failure until training goes on."""

    def __init__(self, kept: Replica, checkpoints: Checkpoints | None, limit: float) -> None:
        self._kept, self._checkpoints, self._limit = kept, checkpoints, limit
        self._began, self._warn_after = time.monotonic(), CHECKPOINT_SECONDS
        self._written_on: Comm | None = None  # A checkpoint begins again if a member is lost while it is written.

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def wants_checkpoint(self) -> bool:
        return self.seconds() > min(CHECKPOINT_SECONDS, self._limit)

    def wait(self, comm: Comm, statuses: list[recovery.Status], size: int, shards: int, is_stopping: bool) -> None:
        """Is one round of the wait. This member gives up only once the checkpoint has been written."""
        missing = sorted(set(range(size)).difference(each.rank for each in statuses))
        plan, saved = recovery.plan(statuses, shards), statuses[0].checkpoint or 0
        if any(each.is_writing for each in statuses):
            pass
        elif self._checkpoints and plan and plan.steps > saved and self._written_on is not comm:
            if any(each.wants_checkpoint for each in statuses):
                self._written_on = comm
                own = (shard for shard, source in plan.sources.items() if source == comm.rank)
                images = {shard: self._kept.image(shard, plan.version) for shard in own}
                self._checkpoints.begin(plan.steps, statuses[0].random, images)
        elif is_stopping:
            raise Stopped
        elif self.seconds() > self._limit:
            outcome = f"the newest checkpoint has step {saved}" if saved else "there is no checkpoint"
            raise NoReplacement(f"ranks {missing} have not been replaced within {self._limit} s, and {outcome}")
        if comm.rank == 0 and self.seconds() > self._warn_after:
            self._warn_after += WARNING_SECONDS
            log.warning("tutti: training has waited %.0f s for a replacement of ranks %s", self.seconds(), missing)
        time.sleep(IDLE_SECONDS)
