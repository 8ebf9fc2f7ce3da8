"""Trainer and its parts. docs/architecture.md says how they work together.

    trainer.py         the public class
    calls.py           a step, in the parts that a job runs;  evaluation.py has a call of evaluate
    job.py             makes each call on all workers or on none, and writes the checkpoints that are due
    following.py       a worker that must catch up with the others in the script
    small_state.py     what a script may branch by;  names.py identifies its functions and calls
    elastic_job.py     the job of a plain model, whose workers come and go
    fixed_job.py       the job of an FSDP2 or DDP model, whose ranks are replaced
    stall.py           what the survivors do while a rank is missing
    recovery.py        decides from which copies the ranks recover, with no I/O
    roster.py          gives replacements their rank numbers
    set_up.py          answers the collectives that a replacement's script calls before it has a Trainer
    process_groups.py  rebuilds the process groups, and defers their failures
    replicas.py        what a rank can recover from: its replica of a DDP model, or snapshots of its shard
    snapshots.py       a rank's last two states in host memory;  slab.py has that memory
    mirror.py          the second copy of each snapshot, on another rank;  channels.py carries it
    state.py           the state of a job as tensors and a small description;  trees.py walks it
    checkpoints.py     a directory of checkpoints;  dcp.py has the format of one
    models.py          what differs between plain, DDP and FSDP2 models
    gradients.py       the backward passes of a step, and their weights
    reducers.py        how the gradients travel, and what becomes of error feedback
    fsdp_collectives.py  what a reducer puts in place of FSDP2's collectives
    skipped.py         finds gradients that no optimizer has used
    drift.py           compares the replicas
    sampler.py         the global batches;  batches.py loads a worker's part of them
    messages.py        objects and tensors on a communicator;  staging.py makes buffers of tensors
    background.py      a thread that runs functions in turn

The program's thread owns everything, except what it hands to a Background.
"""
