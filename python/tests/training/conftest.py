import signal

import pytest
from cluster import Cluster


@pytest.fixture
def cluster(tmp_path):
    yield (made := Cluster(tmp_path))
    made.signal(signal.SIGKILL)


@pytest.fixture
def store(free_address):
    """The variables with which founders meet through PyTorch's store."""
    host, port = free_address.split(":")
    return {"MASTER_ADDR": host, "MASTER_PORT": port, "TUTTI_SECRET": "x" * 32}
