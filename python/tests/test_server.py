"""The background server, under threads, forks, Ctrl-C, a new environment and its own death."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support import eventually

import calve
from calve import CalveError, Job, Sandbox

INTERRUPTED = """
import os, signal, sys, time
import calve

signal.signal(signal.SIGINT, signal.default_int_handler)
with calve.Sandbox.clone(sys.argv[1]) as sandbox:
    with sandbox.stream(["count", "1"]) as stream:
        if os.fork() == 0:
            stream.close()
            os._exit(calve.run(sys.argv[1], calve.Job(["ping"])).exit_code)
        assert os.wait()[1] == 0
        assert list(stream) and stream.result.exit_code == 0
    try:
        calve.run(sys.argv[1], calve.Job(["sleep", "400000"]), name="job")
    except KeyboardInterrupt:
        while calve.Sandbox("job").info():
            time.sleep(0.05)
        sys.exit(sandbox.exec(["ping"]).exit_code)
sys.exit("there was no Ctrl-C")
"""


def own_servers() -> list[int]:
    """Those that this process started."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().endswith(b"\0serve-python\0%d\0" % os.getpid()):
                pids.append(int(path.parent.name))
    return pids


def test_threads_get_their_own_answers(snapshot: Path) -> None:
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: calve.run(snapshot, Job(["count", str(n)])), range(10))
        assert [int(result.stdout.split()[-1]) for result in results] == list(range(10))


def test_ctrl_c_and_a_fork_end_only_their_own_calls(snapshot: Path) -> None:
    command = [sys.executable, "-c", INTERRUPTED, str(snapshot)]
    with subprocess.Popen(command, process_group=0) as program:
        eventually("it runs the job", lambda: bool(program.poll() or Sandbox("job").info()))
        os.killpg(program.pid, signal.SIGINT)
    assert program.returncode == 0


def test_servers_do_not_pile_up_and_one_that_dies_is_replaced(
    snapshot: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    with Sandbox.clone(snapshot, detach=True) as sandbox:
        for number in range(3):
            monkeypatch.setenv("CHANGED", str(number))
            assert sandbox.exec(["ping"], env={"CHANGED": None}).exit_code == 0
        eventually("one server is left", lambda: len(own_servers()) == 1)
        with ThreadPoolExecutor() as pool:
            job = pool.submit(calve.run, snapshot, Job(["sleep", "400000"]), name="job")
            eventually("the job runs", lambda: len(Sandbox.list()) == 2)
            os.kill(own_servers()[0], signal.SIGKILL)
            with pytest.raises(CalveError, match="server ended"):
                job.result()
        eventually("it is gone", lambda: not own_servers())
        eventually("its job is gone", lambda: Sandbox.list() == [sandbox])
        assert sandbox.exec(["ping"]).exit_code == 0
