"""Tensors and arrays in shareable memory."""

import copy
import gc
import io
import os
import pickle
import random
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.distributed as dist
import tutti
import tutti.torch
from mappings import allocation_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_collectives_take_shareable_and_ordinary_tensors_together(job):
    def check(rank):
        for shareable_ranks in (0, 1), (0,):
            new = tutti.torch.empty if rank in shareable_ranks else torch.empty
            tensor = new(300, 1000, dtype=torch.int32).fill_(rank + 1)
            assert (allocation_of(tensor.data_ptr()) is not None) == (rank in shareable_ranks)
            dist.all_reduce(tensor)
            assert tensor.shape == (300, 1000) and tensor.eq(3).all()
        assert tutti.torch.empty((2, 0)).shape == (2, 0) and tutti.torch.empty(()).dtype == torch.float32
        for size, dtype in ((-1,), None), ((1.5,), None), ((1,), np.float32):
            with pytest.raises(tutti.InvalidArgument):
                tutti.torch.empty(*size, dtype=dtype)
        with pytest.raises(RuntimeError, match="allocate"):
            tutti.torch.empty(1 << 55)

    job(2, check, on_cpu=True)


def test_memory_is_freed_with_its_last_view(processes):
    def check(_):
        for new in lambda: tutti.torch.empty(1000), lambda: np.frombuffer(tutti.alloc(4000), np.float32):
            view = torch.as_tensor(new()).fill_(7)[10:]
            address = view.data_ptr()
            assert allocation_of(address) and view.eq(7).all()
            del view
            assert not allocation_of(address)

    processes(1, check)


def test_thousands_of_tensors_take_few_descriptors_and_never_overlap(processes):
    def check(_):
        tutti.torch.empty(1)
        before, seeded, held = descriptors(), random.Random(1), []
        for number in range(6000):
            length = seeded.choice([1, 17, 1000, 30_000]) if number % 1000 else 9_000_000
            held.append((number, tutti.torch.empty(length, dtype=torch.int32).fill_(number)))
            if seeded.random() < 0.4:
                held.pop(seeded.randrange(len(held)))
        assert descriptors() - before < 12
        assert all(each.eq(number).all() and each.data_ptr() % 64 == 0 for number, each in held)
        held.clear()
        assert descriptors() == before

    processes(1, check)


def test_a_forked_child_neither_frees_nor_reuses_its_parents_memory(processes):
    def check(_):
        held = [tutti.torch.empty(5000).fill_(1), torch.frombuffer(tutti.alloc(20_000), dtype=torch.float32).fill_(1)]
        if (child := os.fork()) == 0:
            was_read = all(each.eq(1).all() for each in held)
            held.clear()
            is_own = not allocation_of(tutti.torch.empty(5000).fill_(2).data_ptr())
            os._exit(0 if was_read and is_own else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert all(each.eq(1).all() for each in held)

    processes(1, check)


def test_copies_and_pickles_have_the_values_and_no_more(processes):
    def check(_):
        tensor, expected = tutti.torch.empty(100).copy_(torch.arange(100)), torch.arange(100.0)
        torch.save(tensor, file := io.BytesIO())
        assert len(file.getvalue()) < 4000
        copies = torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)
        assert all(each.equal(expected) and not allocation_of(each.data_ptr()) for each in copies)
        assert tensor.resize_(200)[:100].equal(expected) and allocation_of(tensor.data_ptr())
        sent = pickle.loads(ForkingPickler.dumps(tensor))  # PyTorch moves it to its own kind of shared memory.
        assert sent[:100].equal(expected) and tensor.is_shared() and not allocation_of(tensor.data_ptr())

    processes(1, check)


@pytest.mark.parametrize("setting", [None, "0"])
def test_ddp_gets_shareable_buckets_only_if_asked_and_frees_them(job, monkeypatch, setting):
    def check(rank):
        for _ in range(2):
            model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64), gradient_as_bucket_view=True)
            for _ in range(3):
                model.zero_grad()
                model(torch.full((1, 64), rank + 1.0)).sum().backward()
                address = model.module.weight.grad.data_ptr()
                assert model.module.weight.grad.eq(1.5).all() and bool(allocation_of(address)) == bool(setting)
            del model
            gc.collect()
            dist.barrier()
            assert not allocation_of(address) and os.environ.get("DDP_DISABLE_COMM_MEM") == setting

    monkeypatch.delenv("DDP_DISABLE_COMM_MEM", raising=False)
    if setting:
        monkeypatch.setenv("DDP_DISABLE_COMM_MEM", setting)
    job(2, check, on_cpu=True)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_fsdp_reuses_its_buffers_until_the_group_ends(processes, tmp_path, has_gradients):
    def check(rank):
        dist.init_process_group("tutti", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        model = fully_shard(nn.Linear(64, 64), mesh=init_device_mesh("cpu", (2,)))
        model.set_allocate_memory_from_process_group_for_comm(True)
        seen = []
        for _ in range(5):
            model.zero_grad()
            model(torch.full((1, 64), rank + 1.0)).sum().backward()
            assert model.weight.grad.to_local().eq(1.5).all()
            seen.append(allocation_of(address := model.weight.grad.to_local().data_ptr()))
        if not has_gradients:
            model.zero_grad()
        assert seen[0] and set(seen) == {allocation_of(address)}
        dist.destroy_process_group()
        model.zero_grad()
        assert not allocation_of(address)

    processes(2, check)


def test_cuda_buffers_come_from_pytorchs_allocator(job, gpu):
    def check(rank):
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        assert not backend.supports_tensor_alloc(torch.device("cuda", 0))
        assert backend.allocate_tensor(5, dtype=torch.float32, device=torch.device("cuda")).is_cuda

    job(1, check)
