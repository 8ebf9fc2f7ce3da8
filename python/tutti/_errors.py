class Error(RuntimeError):
    """Any failure of tutti's."""

    reason: str | None = None
    """Of a transfer: unknown_region, out_of_bounds, read_only, revoked, stale, backlog, not_linked or cancelled.

    Of an elastic group: job_over or superseded.
    """
    unconfirmed = False
    """A push that was cut short may still land, until its target revokes."""


class InvalidArgument(Error, ValueError):
    """The call had no effect."""


class PeerError(Error):
    """A peer died, fell silent, gave up or refused."""

    rank: int | None = None
    """The one that a communicator's failure is laid to."""


class Timeout(Error, TimeoutError):
    """A deadline passed. The message names the ranks that had not arrived."""


class JobOver(Error):
    """This process came too late: the job has ended, and there is nothing left to do."""
