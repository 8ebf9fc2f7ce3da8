"""The exceptions that tutti raises."""


class Error(RuntimeError):
    """The base class of tutti's exceptions."""

    reason: str | None = None
    """For a transfer: unknown_region, out_of_bounds, read_only, revoked, stale, backlog, not_linked or cancelled.

    For an elastic group: job_over or superseded.
    """
    unconfirmed = False
    """True if an interrupted push may still write to its target, until the target revokes access."""


class InvalidArgument(Error, ValueError):
    """An argument was refused, and the call had no effect."""


class PeerError(Error):
    """A peer died, went silent, gave up or refused a request."""

    rank: int | None = None
    """The rank that caused the communicator's failure, if it is known."""


class Timeout(Error, TimeoutError):
    """A deadline passed. The message names the ranks that had not arrived."""


class JobOver(Error):
    """This process came too late: the job has ended, and there is nothing left to do."""


class Unrecoverable(Error):
    """A Trainer cannot go on, and another attempt at the step would not help."""
