import multiprocessing
import os
import subprocess
import sys
import time

import pytest
from tutti import elastic


def test_a_job_is_over_once_closed_and_not_after_an_exception(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_RENDEZVOUS", f"file://{tmp_path}")

    def check(_):
        with pytest.raises(ZeroDivisionError), elastic.Group(bytes, len):
            raise ZeroDivisionError
        with elastic.Group(bytes, len) as group:
            group.step(lambda comm: comm.size, list)
        with pytest.raises(elastic.JobOver, match="after 1 steps") as caught:
            elastic.Group(bytes, len)
        assert caught.value.reason == "job_over"

    processes(1, check)


def test_a_program_that_never_closes_ends_its_job_by_exiting(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_RENDEZVOUS", f"file://{tmp_path}")
    program = [sys.executable, "-c", "from tutti import elastic; elastic.Group(bytes, len).step(id, list)"]
    subprocess.run(program, check=True, timeout=60)
    assert "JobOver" in subprocess.run(program, check=False, capture_output=True, text=True, timeout=60).stderr


@pytest.mark.parametrize("way", ["close", "finish", "fail"])
def test_what_a_spare_gets_from_the_last_member(processes, monkeypatch, free_address, way):
    monkeypatch.setenv("TUTTI_SECRET", "a secret")
    opened = multiprocessing.Event()

    def knocks():
        with open("/proc/net/tcp") as table:
            port = int(free_address.rpartition(":")[2])
            return any(line.split()[1].endswith(f":{port:04X}") and line.split()[3] == "01" for line in table)

    def member():
        os.environ["TUTTI_DOOR"] = free_address
        group = elastic.Group(lambda: b"the state", pytest.fail, max_size=1)
        opened.set()
        while not knocks():
            group.step(id, list)
        for _ in range(50):  # for the spare's handshake
            group.step(lambda _: time.sleep(0.01), list)
        if way == "fail":
            with pytest.raises(ZeroDivisionError):
                group.step(lambda comm: 1 / comm.rank, list)
        else:
            getattr(group, way)()

    def spare():
        os.environ["TUTTI_JOIN"] = free_address
        opened.wait()
        loaded = []
        if way == "finish":
            with pytest.raises(elastic.JobOver):
                elastic.Group(bytes, loaded.append)
        else:
            with elastic.Group(bytes, loaded.append) as group:
                assert loaded == [b"the state"] and group.steps >= 50
                assert group.step(lambda comm: comm.size, list) == 1

    processes(2, lambda rank: (member, spare)[rank]())
