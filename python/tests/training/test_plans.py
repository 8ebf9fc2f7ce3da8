"""The decisions of a recovery, on seeded random layouts and at sizes that no test could run."""

import random

from tutti.torch._training import recovery
from tutti.torch._training.recovery import Copy, Status


def random_job(chance):
    shards, replicas, hosts = chance.randint(1, 40), chance.choice([1, 1, 2, 3]), chance.randint(1, 6)
    ranks = chance.sample(range(shards * replicas), shards * replicas)
    return shards, [Status(str(rank), f"host{chance.randrange(hosts)}", rank, shard=rank % shards) for rank in ranks]


def test_the_loss_of_any_host_leaves_the_last_mirrored_version():
    for seed in range(300):
        shards, statuses = random_job(chance := random.Random(seed))
        holders = recovery.holders(statuses)
        for member, status in enumerate(statuses):
            status.copies += [Copy(status.shard, version, version, True) for version in (7, 8)]
            if member in holders:
                mirrored = [7, 8][: chance.randint(1, 2)]
                statuses[holders[member]].copies += [Copy(status.shard, each, each, False) for each in mirrored]
        hosts = {each.host for each in statuses}
        losses = [[each for each in statuses if each.host == host] for host in hosts]
        for lost in losses if len(hosts) > 1 else [[each] for each in statuses if len(statuses) > 1]:
            left = [each for each in statuses if each not in lost]
            after = left + [Status("new", each.host, each.rank, shard=each.shard) for each in lost]
            plan = recovery.plan(after, shards)
            assert plan and plan.version in (7, 8), seed
            assert [member for _, member in plan.transfers(after)] == list(range(len(left), len(after))), seed
            for source, member in plan.transfers(after):
                assert any(each[:2] == (after[member].shard, plan.version) for each in after[source].copies), seed


def test_newcomers_get_the_vacant_ranks_that_they_want_or_else_neighbouring_ones():
    statuses = [Status("", "a", 4), Status("", "c", None, local_rank=1), Status("", "b", None, wanted_rank=1)]
    statuses += [Status("", "c", None, wanted_rank=4), Status("", "a", 0)]
    assert recovery.assign_ranks(statuses, 5) == [4, 3, 1, 2, 0]


def test_a_replayed_shard_gives_way_to_a_replica_that_was_not_replayed():
    def status(shard, is_replayed):
        return Status("", "", 0, shard=shard, copies=[Copy(shard, 3, 3, True, is_replayed)])

    statuses = [status(0, True), status(0, False), status(1, True), status(1, True)]
    plan = recovery.plan(statuses, 2)
    assert plan.transfers(statuses) == [(1, 0)] and plan.corrections(statuses) == [(0, 2), (0, 3)]
