import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tutti import barrier, elastic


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


@pytest.mark.parametrize("way", ["close", "finish", "suspend", "fail", "exit"])
def test_what_a_spare_gets_from_the_last_member(processes, monkeypatch, free_address, way):
    monkeypatch.setenv("TUTTI_SECRET", "a secret")
    opened = multiprocessing.Event()

    def asks_to_join():
        with open("/proc/net/tcp") as table:
            port = int(free_address.rpartition(":")[2])
            return any(line.split()[1].endswith(f":{port:04X}") and line.split()[3] == "01" for line in table)

    def member():
        os.environ["TUTTI_DOOR"] = free_address
        group = elastic.Group(lambda: b"the state", pytest.fail, max_size=1)
        opened.set()
        while not asks_to_join():
            group.step(id, list)
        for _ in range(50):  # for the spare's handshake
            group.step(lambda _: time.sleep(0.01), list)
        if way == "fail":
            with pytest.raises(ZeroDivisionError):
                group.step(lambda comm: 1 / comm.rank, list)
        elif way == "exit":
            with pytest.raises(SystemExit):
                group.step(lambda _: sys.exit(143), list)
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


def test_a_member_that_wakes_after_the_end_learns_that_the_job_is_over(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_RENDEZVOUS", f"file://{tmp_path}")
    monkeypatch.setenv("TUTTI_SILENCE_LIMIT", "1s")
    sleeper = multiprocessing.Value("i", 0)

    def pause(comm):
        sleeper.value = os.getpid()
        signal.raise_signal(signal.SIGSTOP)
        comm.do(barrier())

    def member(_):
        with elastic.Group(bytes, len) as group:
            while group.step(lambda comm: comm.size, list) < 2:
                pass
            if group.step(lambda comm: comm.rank, list) == 1:  # of two halves, that with rank 0 goes on
                with pytest.raises(elastic.JobOver):
                    group.step(pause, list)
                return
            group.step(lambda comm: comm.do(barrier()), list)
        os.kill(sleeper.value, signal.SIGCONT)

    processes(2, member)


PRELUDE = """
import signal, sys
from tutti.elastic import Group, JobOver

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
"""

ENDINGS = {
    "Group(bytes, len); sys.exit(3)": False,
    "Group(bytes, len); sys.exit('no data')": False,
    "Group(bytes, len); signal.raise_signal(signal.SIGTERM)": False,
    "Group(bytes, len).suspend()": False,
    "Group(bytes, len, on_change=lambda _: 1 / 0)": False,
    "with Group(bytes, len): signal.raise_signal(signal.SIGTERM)": False,
    "with Group(bytes, len): signal.raise_signal(signal.SIGINT)": False,
    "group = Group(bytes, len)\ntry: 1 / 0\nfinally: group.close()": False,
    "group = Group(bytes, len)\ntry: raise KeyboardInterrupt\nexcept KeyboardInterrupt: group.close()": False,
    "group = Group(bytes, len)\ntry: next(iter(()))\nexcept StopIteration: group.close()": True,
    "group = Group(bytes, len)\ntry: 1 / 0\nfinally: group.finish()": True,
    "try: 1 / 0\nexcept ZeroDivisionError: Group(bytes, len).close()": True,
    "Group(bytes, len); sys.exit(0)": True,
    "with Group(bytes, len): sys.exit()": True,
}


def test_only_a_program_that_ends_well_ends_its_job(tmp_path):
    def is_over_after(number, ending):
        environment = {**os.environ, "TUTTI_RENDEZVOUS": f"file://{tmp_path}/{number}"}
        for program in (ending, "try: Group(bytes, len); print('again')\nexcept JobOver: print('over')"):
            command = [sys.executable, "-c", PRELUDE + program]
            ran = subprocess.run(command, env=environment, check=False, capture_output=True, text=True, timeout=60)
        return {"over\n": True, "again\n": False}.get(ran.stdout, ran.stderr)

    with ThreadPoolExecutor(len(ENDINGS)) as pool:
        assert dict(zip(ENDINGS, pool.map(is_over_after, itertools.count(), ENDINGS), strict=True)) == ENDINGS
