"""Data-parallel training that continues while workers die and join."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._errors import Error, InvalidArgument
from ..._exits import cause_of_exit, is_success
from ..._member import Change
from ..._ops import Reduction
from . import roster
from .batches import Batches
from .calls import Call, Step
from .checkpoints import Checkpoints
from .elastic_job import ElasticJob
from .evaluation import Evaluation
from .fixed_job import FixedJob
from .job import Job, Stopped
from .models import model_of
from .names import CallSites
from .reducers import reducer_of
from .sampler import Sampler
from .state import STEP_KEY, State, Stateful


class Trainer:
    """Data-parallel training of an FSDP2, DDP or plain model, which continues while workers die and join.

    The constructor returns once this worker has the job's state. That is the state of the model, of the optimizer, and
    of everything in also, such as a scheduler. It comes from the other workers, or else from the newest checkpoint.
    docs/training.md describes the options.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sampler: Sampler | DataLoader[Any],
        *,
        also: Sequence[Stateful] = (),
        micro_batch_size: int | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int | None = None,
        start_step: int | None = None,
        min_size: int = 1,
        max_size: int | None = None,
        name: str = "",
        on_change: Callable[[Change], object] | None = None,
        timeout: float | None = None,
        replacement_timeout: float = 600,
        quantized: int | None = None,
        error_feedback: bool = True,
    ) -> None:
        self._batches = Batches(sampler, micro_batch_size)
        self._state = state = State(model_of(model), optimizer, also, self._batches.sampler)
        state.progress.steps = _first_step(optimizer, start_step)
        _check_options(state, (min_size, max_size), timeout, replacement_timeout)
        if state.model.uses_process_groups:
            self._batches.check_none_is_empty(torch.distributed.get_world_size())
        reducer = reducer_of(state, quantized, error_feedback)
        if checkpoint_dir is None and (checkpoint_every, keep_checkpoints) != (None, None):
            raise InvalidArgument("checkpoint_every and keep_checkpoints need a checkpoint_dir")
        checkpoints = (
            None if checkpoint_dir is None else Checkpoints(checkpoint_dir, checkpoint_every, keep_checkpoints, state)
        )
        common: dict[str, Any] = {"name": name, "on_change": on_change, "timeout": timeout}
        self._job: Job = (
            FixedJob(state, reducer, checkpoints, replacement_timeout=replacement_timeout, **common)
            if state.model.uses_process_groups
            else ElasticJob(state, reducer, checkpoints, min_size=min_size, max_size=max_size, **common)
        )
        self._process, self._is_open, self._is_in_call = os.getpid(), True, False
        self._sites = CallSites()
        self._earlier_handler: Any = None
        if state.model.uses_process_groups:
            self._run(Call("start"))
        if checkpoints:
            self._catch_sigterm()
        atexit.register(self._leave_at_exit)

    @property
    def steps(self) -> int:
        """The number of steps that the job has committed."""
        return self._state.progress.steps

    @property
    def rank(self) -> int:
        """This worker's number. With a plain model, it may change from one step to the next."""
        return self._job.place[0]

    @property
    def size(self) -> int:
        """The number of workers."""
        return self._job.place[1]

    @property
    def is_writer(self) -> bool:
        """True on one worker, which should write the logs. When that worker is lost, another takes over."""
        return self._job.is_writer

    def step(self, loss_of: Callable[[Any], Any], apply: Callable[[], object] | None = None) -> float:
        """Trains on the next global batch, and returns its mean loss.

        loss_of gets some samples, as indices or from the DataLoader. It returns their mean loss, or a pair of that and
        its weight, such as the number of tokens. apply runs with the whole batch's gradients in place, and the default
        is the optimizer's step. Both may run again if a worker dies, but the state changes only once.
        """
        job, apply = self._job, apply or self._state.optimizer.step
        step = Step(self._state, self._batches, job.reducer, job.skipped, loss_of, apply)
        return float(self._run(step))

    def evaluate(self, function: Callable[[int, int], Any], op: Reduction = "sum") -> Any:
        """Calls function(rank, size) on every worker, in evaluation mode without gradients, and reduces the results.

        The function returns numbers or tensors, which may be in tuples, lists or dictionaries. The result has the same
        form, on the CPU, and a tensor of no dimensions becomes a number. The function runs again if a worker dies.
        """
        if op not in ("sum", "avg", "min", "max"):
            raise InvalidArgument(f'evaluate takes "sum", "avg", "min" or "max", and not {op!r}')
        return self._run(Evaluation(self._state, function, op, self._sites.present()))

    def close(self) -> None:
        """Writes a last checkpoint, if there is a checkpoint_dir, and leaves the job.

        With a plain model the others may go on, and the last worker hands the state to a waiting spare.
        With FSDP2 or DDP, all ranks call it together. During an exception, it leaves at once with no checkpoint.
        """
        self._leave_after(self._job.member.error_being_handled())

    def suspend(self) -> None:
        """Writes a checkpoint, if there is a checkpoint_dir, and leaves a job that may be started again."""
        self._leave(self._job.stop, self._job.member.suspend)

    def finish(self) -> None:
        """Closes, and declares the job over. Spares get JobOver in place of the state."""
        self._leave(self._job.close, self._job.member.finish)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *raised: object) -> None:
        self._leave_after(raised[1] if isinstance(raised[1], BaseException) else None)

    def _run(self, call: Call) -> Any:
        if not self._is_open:
            raise Error("this worker has left its job")
        if self._is_in_call:
            raise InvalidArgument("call step and evaluate from the script's loop, and not from within each other")
        self._is_in_call = True
        try:
            return self._job.run(call)
        except BaseException as error:
            self._leave(self._job.abandon, self._job.member.suspend)
            if isinstance(error, Stopped):
                self._end_for_sigterm()
            raise
        finally:
            self._is_in_call = False

    def _leave_after(self, error: BaseException | None) -> None:
        member = self._job.member
        if not is_success(error):  # The state may be half changed, so it gets no checkpoint.
            self._leave(self._job.abandon, member.suspend)
        elif self._state.model.uses_process_groups:
            self.finish()
        else:
            self._leave(self._job.close, lambda: member.leave_after(None))

    def _leave(self, last_call: Callable[[], object], leave: Callable[[], object]) -> None:
        if not self._is_open:
            return
        self._is_open = False
        atexit.unregister(self._leave_at_exit)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._release_sigterm)
            afterwards.callback(self._batches.close)
            afterwards.callback(self._job.release)
            afterwards.callback(self._job.member.suspend)  # It does nothing if the worker has left in another way.
            try:
                last_call()
            except Stopped:
                self._end_for_sigterm()
            leave()

    def _leave_at_exit(self) -> None:
        if os.getpid() == self._process:
            self._leave_after(cause_of_exit())

    def _catch_sigterm(self) -> None:
        def note(*_: object) -> None:
            self._job.is_stopping = True

        is_catchable = signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None)
        if is_catchable and threading.current_thread() is threading.main_thread():
            self._earlier_handler, self._handler = signal.signal(signal.SIGTERM, note), note

    def _release_sigterm(self) -> None:
        if self._earlier_handler is not None and signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, self._earlier_handler)

    def _end_for_sigterm(self) -> None:
        if callable(self._earlier_handler):
            self._earlier_handler(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM) from None


def _first_step(optimizer: torch.optim.Optimizer, given: int | None) -> int:
    """An optimizer that has been loaded has the step at which a Trainer left it."""
    if given is not None:
        if given < 0:
            raise InvalidArgument(f"the start_step is {given}")
        return given
    if STEP_KEY in optimizer.param_groups[0]:
        return int(optimizer.param_groups[0][STEP_KEY])
    counts = (state.get("step", 1) for state in optimizer.state.values() if isinstance(state, dict) and state)
    if any(count.any() if isinstance(count, Tensor) else count for count in counts):
        raise InvalidArgument(
            "the optimizer has taken steps outside a Trainer, so the place in the data is unknown: give start_step, "
            "which is 0 for the first batch"
        )
    return 0


def _check_options(
    state: State, sizes: tuple[int, int | None], timeout: float | None, replacement_timeout: float
) -> None:
    if timeout is not None and not timeout > 0 or not replacement_timeout > 0:
        raise InvalidArgument(f"the timeout is {timeout} s, and the replacement_timeout {replacement_timeout} s")
    if any(type(each).__name__ in ("ZeroRedundancyOptimizer", "PostLocalSGDOptimizer") for each in state.optimizers):
        raise InvalidArgument("a Trainer does not support optimizers that communicate: use fully_shard")
    if not state.model.uses_process_groups:
        if roster.seat:
            raise InvalidArgument(
                "a plain model needs no init_process_group: leave that out, or use DDP or fully_shard"
            )
        return
    if sizes != (1, None):
        raise InvalidArgument("min_size and max_size are for plain models: with DDP or FSDP2, the size is WORLD_SIZE")
    if any(id(each) not in state.model.names for each in state.parameters()):
        raise InvalidArgument("the optimizer has parameters that are not the model's: make it after fully_shard or DDP")
    state.capture()  # It refuses DTensors that a checkpoint could not describe.
