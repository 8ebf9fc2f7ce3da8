"""The transfer API on tensors."""

import functools
import os

import numpy as np
import pytest
import torch
import tutti
from tutti import transfer
from tutti.transfer import Blocks


@pytest.fixture
def agents(processes):
    """Runs a function of two agents, of which the second has linked to the first."""

    def run(function, linked=True):
        def main(_):
            torch.set_num_threads(1)
            with transfer.Agent("127.0.0.1:0", "s") as owner, transfer.Agent("127.0.0.1:0", "s") as user:
                if linked:
                    user.link(owner.address)
                function(owner, user)

        processes(1, main)

    return run


def noise(shape, dtype, device):
    size = torch.empty(shape, dtype=dtype, device="meta").nbytes
    return torch.randint(1, 256, (size,), dtype=torch.uint8).to(device).view(dtype).view(shape)


def same(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def event_of(agent, kind):
    while (event := agent.next_event(60)).kind != kind:
        pass
    return event


def test_tensors_of_every_type_move_and_types_must_agree(agents, device):
    types = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.int64

    def check(owner, user):
        for dtype in types:
            source, copy = noise((6, 4), dtype, device), torch.zeros(6, 4, dtype=dtype, device=device)
            handle = owner.register(str(dtype), source, "read_only").handle
            assert handle.dtype == str(dtype).removeprefix("torch.")
            user.pull(user.register(str(dtype), copy), handle, torch.tensor([[0, 0, source.nbytes]])).wait()
            assert same(copy, source)

        handle = user.lookup(owner.address, "torch.bfloat16")
        halves, raw = torch.zeros(24, dtype=torch.float16, device=device), bytearray(48)
        with pytest.raises(tutti.InvalidArgument, match="holds float16, and the source bfloat16"):
            user.pull(user.register("halves", halves), handle, [(0, 0, 48)]).wait()
        user.pull(user.register("raw", raw), handle, [(0, 0, 48)]).wait()
        assert not halves.any() and all(raw)
        weights = torch.nn.Parameter(torch.ones(3, device=device))
        assert owner.register("weights", weights).handle.layout == transfer.Layout(1, 1, 12, 12, 12)

    agents(check)


def test_block_numbers_may_be_tensors_and_arrays(agents, device):
    forms = (
        list,
        functools.partial(torch.tensor, dtype=torch.int32, device=device),
        lambda numbers: torch.tensor(numbers).repeat_interleave(2)[::2],
        lambda numbers: list(torch.tensor(numbers)),
        functools.partial(np.array, dtype=np.int16),
        bytes,
    )

    def check(owner, user):
        source, copy = noise((1, 8, 4), torch.int32, device), torch.zeros(1, 8, 4, dtype=torch.int32, device=device)
        theirs, own = owner.register_cache("kv", source), user.register_cache("kv", copy)
        for form in forms:
            copy.zero_().sum().item()
            with theirs.grant("read_only", form([5, 2])) as grant:
                user.pull(own, grant.handle, Blocks(form([0, 7]), form([5, 2]), torch.tensor(0))).wait()
            assert same(copy[:, [0, 7]], source[:, [5, 2]]) and not copy[:, 1:7].any()
        for bad in [-1], [1.0], torch.tensor([True]), torch.tensor([[1]]), torch.tensor(1), [1 << 64], None, "1":
            with pytest.raises(tutti.InvalidArgument, match="blocks"):
                theirs.grant("read_only", bad)
        for bad in [(0, 0)], [1, 2, 3], torch.zeros(3, 2, dtype=torch.int64), [(0, 0, -1)]:
            with pytest.raises(tutti.InvalidArgument):
                user.pull(own, theirs.handle, bad)

    agents(check)


# Each makes 3 layers of the shape (blocks, heads, tokens, channels).
ARRANGEMENTS = {
    "separate": lambda new, b, h: [new((b, h, 16, 64)) for _ in range(3)],
    "by layer": lambda new, b, h: list(new((3, b, h, 16, 64))),
    "by block": lambda new, b, h: new((b, 3, h, 16, 64)).unbind(1),
    "padded": lambda new, b, h: [layer[:, :h] for layer in new((3, b, h + 1, 16, 64))],
    "by token": lambda new, b, h: [new((b, 16, h, 64)).transpose(1, 2) for _ in range(3)],
}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_cache_of_many_tensors_is_sliced_by_head(agents, device, transport, monkeypatch):
    monkeypatch.setenv("TUTTI_TRANSPORT", transport)

    def check(owner, user):
        new = functools.partial(noise, dtype=torch.bfloat16, device=device)
        for name, arrange in ARRANGEMENTS.items():
            for heads in 1, 2:
                source, copy = arrange(new, 30, 4), arrange(new, 40, heads)
                expected = [layer.clone() for layer in copy]
                theirs = owner.register_cache("kv", source, head_axis=1)
                own = user.register_cache("kv", copy, head_axis=-3)
                assert theirs.handle.layout[:3] == (3, 30, 4 * 16 * 64 * 2) and theirs.handle.layout.heads == 4
                dst, src = torch.randperm(40)[:25], torch.randperm(30)[:25]
                blocks = Blocks(dst, src, src_head=2, heads=heads)
                user.pull(own, theirs.grant("read_only", src).handle, blocks, note=name.encode()).wait()
                assert event_of(owner, "notified").note == name.encode() and owner.next_event(0) is None
                for got, wanted, layer in zip(copy, expected, source, strict=True):
                    wanted.view(torch.int16)[dst] = layer.view(torch.int16)[src, 2 : 2 + heads]
                    assert same(got, wanted), name
                theirs.deregister()
                own.deregister()
        assert [peer.transport for peer in user.peers()] == [transport]

    agents(check)


def test_caches_that_do_not_fit_are_refused(agents):
    def check(owner, user):
        layer = torch.zeros(4, 2, 8)
        for cache, axis, words in (
            ([], None, "at least one layer"),
            ([layer, layer], None, "overlap"),
            ([layer, layer.half()], None, "layer 1 has the type float16"),
            ([torch.zeros(2, 4, 8).transpose(0, 1)], None, "not each in one piece"),
            ([layer[:1].expand(4, 2, 8)], None, "overlap"),
            ([torch.zeros(4, 2, 8, 16).transpose(2, 3)], 1, "Permute"),
            ([layer.transpose(1, 2)], None, "Permute"),
            ([layer], 0, "head axis"),
            ([layer], 3, "head axis"),
            ([layer.to("meta")], None, "on the CPU or on CUDA"),
            ({"layer": layer}, None, "not str"),
        ):
            with pytest.raises(tutti.InvalidArgument, match=words):
                owner.register_cache("kv", cache, head_axis=axis)
        with pytest.raises(tutti.InvalidArgument, match="contiguous"):
            owner.register("kv", layer[:, 0])
        theirs = owner.register_cache("kv", [np.ones((4, 2, 8), np.float32)], "read_only", head_axis=1)
        own = user.register_cache("kv", [torch.zeros(4, 8, 2)], head_axis=2)
        with pytest.raises(tutti.InvalidArgument, match="want a Handle"):
            user.pull(own, theirs.handle.text, Blocks([0], [0]))
        with pytest.raises(tutti.InvalidArgument, match="rows of heads"):
            user.pull(own, theirs.handle, Blocks([0], [0])).wait()

    agents(check)


def test_polling_links_and_notes(agents, free_address):
    def check(owner, user):
        theirs, own = owner.register("kv", b"data", "read_only"), user.register("own", copy := bytearray(4))
        link, unreachable = user.start_link(owner.address), user.start_link(free_address)
        good, bad = (user.pull(own, theirs.handle, [(0, 0, 4)], after=each) for each in (link, unreachable))
        pending = {link, unreachable, good, bad}
        while pending:
            pending -= set(tutti.poll(pending))
        assert (good.status, good.error, copy) == ("succeeded", None, b"data")
        assert bad.status == "failed" and free_address in str(bad.error)
        assert user.pull(own, theirs.handle, [], after=unreachable).status == "failed"
        user.pull(own, theirs.handle, [], after=link).wait()

        user.notify(owner.address, b"a\0b").wait()
        assert event_of(owner, "notified")[1:4] == (user.address, "", b"a\0b")
        (peer,) = user.peers()
        assert peer[:4] == (owner.address, "ready", "shm", ()) and peer.bytes_received >= 4
        assert user.stats()[:3] == (1, 1, 1)

    agents(check, linked=False)


def test_named_grants_expire_unless_they_are_renewed(agents):
    def check(owner, user):
        theirs, own = owner.register_cache("kv", [torch.ones(4, 2)]), user.register_cache("kv", [torch.zeros(4, 2)])
        grant = theirs.grant("read_only", [3], name="request ü", lease=3600)
        assert grant.handle == theirs.handle.named("request ü")
        user.renew(grant.handle).wait()
        user.pull(own, grant.handle, Blocks([0], [3])).wait()
        grant.renew(0.001)
        assert event_of(owner, "expired").grant == "request ü"
        for late in user.renew(grant.handle).wait, lambda: theirs.renew("request ü", 1):
            with pytest.raises(tutti.Error) as caught:
                late()
            assert caught.value.reason == "revoked"

        other = theirs.grant("read_only", [3], name="other")
        theirs.revoke("other")
        with pytest.raises(tutti.PeerError, match="no such grant"):
            user.pull(own, other.handle, Blocks([0], [3])).wait()
        for name, lease in (
            ("a\0b", None),
            ("", None),
            ("x" * 256, None),
            (7, None),
            ("x", 0),
            ("x", "3"),
            ("x", float("nan")),
        ):
            with pytest.raises(tutti.InvalidArgument):
                theirs.grant("read_only", [3], name=name, lease=lease)

    agents(check)


def test_a_transfer_waits_for_an_event_and_its_caller_does_not(agents, gpu):
    def check(owner, user):
        source, copy = torch.zeros(1, 4, 1 << 16, device="cuda"), torch.zeros(1, 4, 1 << 16, device="cuda")
        theirs, own = owner.register_cache("kv", copy, "writable"), user.register_cache("kv", source)
        with pytest.raises(tutti.InvalidArgument, match="recorded"):
            user.push(theirs.handle, own, Blocks([0], [0]), after=torch.cuda.Event())
        source.fill_(1)  # The first launch of a kernel waits for the GPU.
        torch.cuda._sleep(2_000_000_000)
        source.fill_(7)
        (filled := torch.cuda.Event()).record()
        request = user.push(theirs.handle, own, Blocks([1], [2]), after=filled)
        assert request.status == "running" and not filled.query()
        request.wait()
        assert copy[0, :, -1].tolist() == [0, 7, 0, 0]

    agents(check)


def test_a_dead_peers_gpu_memory_is_given_back(processes, gpu, tmp_path):
    size = 8 << 30

    def check(rank):
        with transfer.Agent("127.0.0.1:0", "s") as agent:
            layers = [torch.ones(size // 2 if rank else 64 << 20, dtype=torch.uint8, device="cuda") for _ in range(2)]
            cache = agent.register_cache("kv", [layer.view(-1, 1 << 16) for layer in layers], "read_only")
            if rank:
                (tmp_path / "handle").write_text(cache.handle.text)
                event_of(agent, "notified")
                os.kill(os.getpid(), 9)
            handle = transfer.Handle((tmp_path / "handle").read_text())
            free = torch.cuda.mem_get_info()[0]
            agent.pull(cache, handle, Blocks([0], [0]), after=agent.start_link(handle.peer)).wait()
            agent.notify(handle.peer, b"die")
            assert event_of(agent, "unlinked").reason == "stale"
            for _ in range(600):
                if torch.cuda.mem_get_info()[0] > free + size * 0.9:
                    return
                agent.next_event(0.1)
            pytest.fail("the memory is still held")

    os.mkfifo(tmp_path / "handle")
    processes(2, check, victim=1)
