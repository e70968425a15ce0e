"""Jobs in clones on the nodes of a Ray cluster. Placement and retries are Ray's."""

from collections.abc import Iterable
from typing import Unpack

import ray

from calve import CalveError, Job, Result, SandboxOptions, run
from calve._options import option_flags, snapshot_source
from calve._program import StrPath

__all__ = ["map"]


def map(
    snapshot: StrPath,
    jobs: Iterable[Job],
    *,
    num_cpus: float = 1,
    max_retries: int = 3,
    **options: Unpack[SandboxOptions],
) -> "list[ray.ObjectRef[Result]]":
    """Submits a task for each job, which runs it in a clone of its own, and does not wait.

    Every node must be able to read `snapshot`. A job is run again if its node dies or calve fails,
    and not if its command fails.
    """
    # A mistake is raised here, and not by every task.
    option_flags(SandboxOptions, options)
    task = ray.remote(_run).options(
        num_cpus=num_cpus,
        max_retries=max_retries,
        retry_exceptions=[CalveError],
        scheduling_strategy="SPREAD",
    )
    source = snapshot_source(snapshot)
    return [task.remote(source, job, options) for job in jobs]


def _run(snapshot: str, job: Job, options: SandboxOptions) -> Result:
    return run(snapshot, job, **options)
