"""A Ray cluster of two nodes on loopback, each with its own home. `test_ray.py` starts this."""

import os
import subprocess
from pathlib import Path
from typing import Any

import pytest
import ray
from ray.cluster_utils import Cluster
from support import calve_output, eventually, examples

import calve.ray
from calve import CalveError, Job

JOBS = 100
HOMES = [os.path.abspath(name) for name in ("head", "victim")]


def start_node(cluster: Any, home: str, **options: object) -> Any:
    """The node's workers inherit the environment in which it starts."""
    driver, os.environ["CALVE_HOME"] = os.environ["CALVE_HOME"], home
    node = cluster.add_node(num_cpus=2, include_log_monitor=False, **options)
    os.environ["CALVE_HOME"] = driver
    return node


def is_busy(home: str) -> bool:
    return calve_output("ps", "--json", CALVE_HOME=home) != "[]"


def survive_a_kill(cluster: Any, victim: Any, source: str) -> None:
    # The sleeping jobs make sure that the node is killed while it runs one.
    jobs = [Job(["sleep", "300"] if n % 2 else ["count", str(n)]) for n in range(JOBS)]
    tasks = calve.ray.map(source, jobs)
    eventually("the victim runs a clone", lambda: is_busy(HOMES[1]))
    cluster.remove_node(victim, allow_graceful=False)
    unfinished = ray.wait(tasks, num_returns=JOBS, timeout=0)[1]
    assert unfinished, "the kill came too late"

    results = ray.get(tasks)
    assert [result.exit_code for result in results] == [0] * JOBS
    for n in range(0, JOBS, 2):
        assert results[n].stdout.decode().splitlines() == [*map(str, range(n)), f"= {n:x}"]
    assert all(any(Path(home, "snapshots").iterdir()) for home in HOMES), "a node has no cache"
    print(f"{JOBS} jobs are done, {len(unfinished)} of them after the kill")


def number_jobs(source: str) -> None:
    results = ray.get(calve.ray.map(source, [Job(["identity"])] * 3, name="job{i}"))
    assert [result.stdout.split()[0] for result in results] == [b"job0", b"job1", b"job2"]


def bound_concurrency(source: str) -> None:
    # Two at once would clash over the name, unless they are on different nodes.
    jobs = [Job(["sleep", "200"])] * 4
    tasks = calve.ray.map(source, jobs, concurrency=1, max_retries=0, name="only")
    assert len(ray.wait(tasks, num_returns=4, timeout=0, fetch_local=False)[0]) >= 3
    assert [result.exit_code for result in ray.get(tasks)] == [0] * 4


def report_failures(source: str) -> None:
    assert ray.get(calve.ray.map(source, [Job(["nonsense"])]))[0].exit_code == 1
    with pytest.raises(CalveError, match="absent"):
        ray.get(calve.ray.map(f"{source}-absent", [Job(["ping"])], max_retries=1))


def main() -> None:
    routes = subprocess.check_output(["ip", "route", "show", "table", "all"])
    assert not routes, "this must run in a new network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["sh", "-ec", examples("Ray", "sh")], check=True)
    source = f"file://{os.getcwd()}/store/probe"

    cluster = Cluster()
    start_node(cluster, HOMES[0], include_dashboard=False, no_monitor=True)
    victim = start_node(cluster, HOMES[1])
    os.environ["RAY_ADDRESS"] = cluster.address

    exec(examples("Ray"), {})
    survive_a_kill(cluster, victim, source)
    number_jobs(source)
    bound_concurrency(source)
    report_failures(source)
    eventually("no clone is left", lambda: not any(map(is_busy, HOMES)))


if __name__ == "__main__":
    main()
