"""Jobs in clones on the nodes of a Ray cluster. Ray places and retries them."""

from collections.abc import Iterable
from typing import Unpack

import ray

from calve import CalveError, CloneOptions, Job, Result
from calve._job import Collect, check_batch, run_numbered
from calve._options import StrPath, host_path, snapshot_source
from calve._steps import run_blocking

__all__ = ["map"]


def map(
    snapshot: StrPath,
    jobs: Iterable[Job],
    *,
    num_cpus: float = 1,
    max_retries: int = 3,
    concurrency: int | None = None,
    collect: Collect | None = None,
    **options: Unpack[CloneOptions],
) -> "list[ray.ObjectRef[Result]]":
    """Submits a task for each job, which runs it in a clone of its own.

    Every node must be able to read `snapshot`. A job is run again if its node dies or calve fails,
    and not if its command fails. In the options and in `collect`, `{i}` is the job's number. Files
    are collected on the job's node. This waits only to keep at most `concurrency` tasks unfinished.
    """
    jobs, paths = list(jobs), {guest: host_path(host) for guest, host in (collect or {}).items()}
    check_batch(jobs, concurrency, paths, options)
    task = ray.remote(_run).options(
        num_cpus=num_cpus,
        max_retries=max_retries,
        retry_exceptions=[CalveError],
        scheduling_strategy="SPREAD",
    )
    source = snapshot_source(snapshot)
    tasks: list[ray.ObjectRef[Result]] = []
    unfinished: list[ray.ObjectRef[Result]] = []
    for number, job in enumerate(jobs):
        if len(unfinished) == concurrency:
            _, unfinished = ray.wait(unfinished, fetch_local=False)
        tasks.append(task.remote(source, job, number, paths, options))
        unfinished.append(tasks[-1])
    return tasks


def _run(snapshot: str, job: Job, number: int, collect: Collect, options: CloneOptions) -> Result:
    return run_blocking(run_numbered(snapshot, job, number, collect, options))
