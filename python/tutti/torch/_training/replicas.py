"""What a rank of a fixed job keeps, from which it and the other ranks can recover."""

from collections.abc import Sequence

from ..._comm import Comm
from .background import Background
from .channels import Channels
from .messages import exchange_objects, receive_tensors, send_tensors
from .mirror import Mirror
from .recovery import Copy, Plan, Status
from .slab import Slab
from .snapshots import Snapshot, Snapshots
from .state import Image, State


class Replica:
    """A DDP rank's own state, which is as good as any other's, because it changes only after a vote."""

    can_undo = False

    def __init__(self, state: State) -> None:
        self._state = state
        self._copy: Copy | None = None

    def keep(self, is_replayed: bool = False) -> None:
        """Makes the present state the one that its version stands for."""
        progress = self._state.progress
        self._copy = Copy(0, progress.version, progress.steps, True)

    def copies(self) -> list[Copy]:
        return [self._copy] if self._copy else []

    def image(self, shard: int, version: int) -> Image:
        return self._state.capture()

    def restore(self, comm: Comm, statuses: Sequence[Status], plan: Plan) -> None:
        """Gives every rank the plan's version."""
        destinations = [destination for _, destination in plan.transfers(statuses)]
        if comm.rank == plan.sources[0] and destinations:
            _send(comm, self._state.capture(), destinations)
        elif comm.rank in destinations:
            self._copy = None
            _receive(comm, self._state, plan.sources[0])
            self.keep()

    def kept_image(self) -> Image | None:
        """Returns a copy of the present state in host memory, if there is one."""
        return None

    def rebuild(self, comm: Comm, statuses: Sequence[Status]) -> None:
        """Follows a change of the members."""

    def begin_mirroring(self) -> None:
        """Begins to give the present version to whoever else must have it."""

    def wait_until_kept(self) -> None:
        """Returns once the state may change."""

    def finish_mirroring(self) -> None:
        pass

    def abort_mirroring(self) -> None:
        pass

    def forget_after(self, version: int) -> None:
        pass

    def close(self) -> None:
        pass


class Shard(Replica):
    """An FSDP2 rank's snapshots, and the copies that it holds of other ranks' snapshots."""

    can_undo = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._background = Background("tutti snapshots")
        self._channels = Channels()
        self._snapshots, self._mirror = Snapshots(state, self._background), Mirror(self._background, self._channels)

    def keep(self, is_replayed: bool = False) -> None:
        self._snapshots.take(is_replayed)

    def copies(self) -> list[Copy]:
        return [each.label.copy for each in self._all()]

    def image(self, shard: int, version: int) -> Image:
        return self._best(shard, version).image()

    def restore(self, comm: Comm, statuses: Sequence[Status], plan: Plan) -> None:
        for source, destination in plan.transfers(statuses):
            if comm.rank == source == destination:  # It holds a copy for a replica of its own shard.
                held = self._best(statuses[destination].shard, plan.version)
                with self._snapshots.receiving(held.label) as payload:
                    payload.copy_(held.payload())
            elif comm.rank == source:
                snapshot = self._best(statuses[destination].shard, plan.version)
                exchange_objects(comm, {destination: (snapshot.label, snapshot.slab.address)})
                if exchange_objects(comm, {}, [destination])[destination]:
                    self._channels.exchange(outgoing={destination: snapshot.payload()}, incoming={})
            elif comm.rank == destination:
                self._fetch(comm, source, statuses[source].host == statuses[destination].host)
        self._state.restore(self._snapshots.get(plan.version).image())
        for source, destination in plan.corrections(statuses):
            if comm.rank == source:
                _send(comm, self._state.capture(), [destination], with_shards=False)
            elif comm.rank == destination:
                _receive(comm, self._state, source, with_shards=False)
                self.keep()

    def _fetch(self, comm: Comm, source: int, is_near: bool) -> None:
        """A replacement on its predecessor's host takes over that memory, and needs no copy."""
        label, address = exchange_objects(comm, {}, [source])[source]
        slab = Slab.at(address) if is_near else None
        if slab and slab.claim():
            self._snapshots.adopt(label, slab)
            exchange_objects(comm, {source: False})
            return
        with self._snapshots.receiving(label) as payload:
            exchange_objects(comm, {source: True})
            self._channels.exchange(outgoing={}, incoming={source: payload})

    def kept_image(self) -> Image | None:
        self._snapshots.wait()
        return self._snapshots.get(self._state.progress.version).image()

    def rebuild(self, comm: Comm, statuses: Sequence[Status]) -> None:
        self._mirror.abort()
        self._channels.split_from(comm, hosts=len({each.host for each in statuses}))
        self._mirror.rebuild(comm.rank, statuses)

    def begin_mirroring(self) -> None:
        version = self._state.progress.version
        self._mirror.forget_before(version - 2)
        self._mirror.begin(self._snapshots.get(version))

    def wait_until_kept(self) -> None:
        self._snapshots.wait()

    def finish_mirroring(self) -> None:
        self._snapshots.wait()
        self._mirror.finish()

    def abort_mirroring(self) -> None:
        self._mirror.abort()

    def forget_after(self, version: int) -> None:
        self._snapshots.forget_after(version)

    def close(self) -> None:
        self._mirror.close()
        self._background.close()
        self._snapshots.close()

    def _all(self) -> list[Snapshot]:
        return self._snapshots.all() + self._mirror.all()

    def _best(self, shard: int, version: int) -> Snapshot:
        found = [each for each in self._all() if (each.label.copy.shard, each.label.copy.version) == (shard, version)]
        return min(found, key=lambda each: each.label.copy.is_replayed)


def _send(comm: Comm, image: Image, destinations: list[int], with_shards: bool = True) -> None:
    exchange_objects(comm, dict.fromkeys(destinations, (image.skeleton, image.entries)))
    send_tensors(comm, image.tensors if with_shards else image.whole_tensors(), destinations)


def _receive(comm: Comm, state: State, source: int, with_shards: bool = True) -> None:
    skeleton, entries = exchange_objects(comm, {}, [source])[source]
    image = Image(skeleton, entries, state.places_for(entries))
    receive_tensors(comm, image.tensors if with_shards else image.whole_tensors(), source)
    state.install(image)
