"""The warm Python in the benchmark's Linux guest. src/linux/job.rs has each job's answer.

    worker.py console KIND    as init: answers each job that is named on the serial console
    worker.py sandbox KIND    as a main process: in each clone, answers the job in its input
    worker.py rollback KIND   as a detached process: after each rollback, answers the small job

KIND is `plain` or `numpy`. They are apart, so that the plain jobs' guest holds nothing of NumPy.
"""

import json
import os
import sqlite3
import sys
import termios
import time
from collections.abc import Callable

Jobs = dict[str, Callable[[], int]]


def plain_jobs() -> Jobs:
    table = {number: str(number) * 3 for number in range(200_000)}

    def small() -> int:
        """A short snippet against modules that are already imported."""
        database = sqlite3.connect(":memory:")
        database.execute("create table t (n, text)")
        rows = ((n, table[n * 997]) for n in range(200))
        database.executemany("insert into t values (?, ?)", rows)
        return len(json.dumps(database.execute("select * from t order by text").fetchall()))

    def large() -> int:
        """Reads the whole table, which writes a reference count in each of its pages."""
        return sum(len(text) for text in table.values())

    return {"ping": lambda: 1, "small": small, "large": large}


def numpy_jobs() -> Jobs:
    import numpy

    matrix = (numpy.arange(500_000) * 7919 % 1000).astype(float).reshape(1000, 500)

    def weighted_squares() -> int:
        """Reads a 4 MB matrix, and fills two new ones of that size."""
        deviations = matrix - 500
        return int((deviations * deviations).sum(axis=0) @ numpy.arange(500.0))

    return {"numpy": weighted_squares}


def serve_console(jobs: Jobs) -> None:
    settings = termios.tcgetattr(0)
    settings[1] &= ~termios.OPOST
    settings[3] &= ~termios.ECHO
    termios.tcsetattr(0, termios.TCSANOW, settings)
    print("\n= 0", flush=True)
    for line in sys.stdin:
        print(f"= {jobs[line.strip()]():x}", flush=True)


def time_job(job: Callable[[], int]) -> dict[str, float]:
    start = time.perf_counter()
    answer = job()
    return {"ms": (time.perf_counter() - start) * 1000, "answer": answer}


def serve_clone(jobs: Jobs) -> None:
    # The parent gets no input, so it times its own jobs. The first run of each is a warm-up.
    runs = {name: [time_job(job) for _ in range(4)][1:] for name, job in jobs.items()}
    with open("/run/parent.json", "w") as report:
        json.dump(runs, report)
    with open("/run/calve/ready") as ready:
        name = json.load(ready)["input"]
    print(f"= {jobs[name]():x}", flush=True)
    # An orderly exit would free every object, and so write to all of their pages.
    os._exit(0)


def serve_rollback(jobs: Jobs) -> None:
    runs = [time_job(jobs["small"]) for _ in range(4)][1:]
    with open("/run/waiting.json", "w") as report:
        json.dump(runs, report)
    with open("/run/calve/cloned") as cloned:
        cloned.read()
    print(f"= {jobs['small']():x}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    modes = {"console": serve_console, "sandbox": serve_clone, "rollback": serve_rollback}
    serve = modes[sys.argv[1]]
    serve({"plain": plain_jobs, "numpy": numpy_jobs}[sys.argv[2]]())
