import signal

import pytest
from cluster import Cluster


@pytest.fixture
def cluster(tmp_path):
    yield (made := Cluster(tmp_path))
    made.signal(signal.SIGKILL)
