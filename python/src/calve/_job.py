"""Jobs: each runs in a clone of its own, which is removed when the job ends."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Unpack

from calve import _output
from calve._call import ask
from calve._errors import CalveError
from calve._options import (
    CloneOptions,
    StrPath,
    command_arguments,
    flags,
    host_path,
    input_frames,
    option_flags,
    snapshot_source,
)
from calve._output import Result
from calve._steps import Steps, awaitable, blocking, gather, name_operations

_OWN_FAILURE = 125
_MAX_VARIABLE_BYTES = 64 << 10
_BAR_WIDTH = 20

Collect = Mapping[str, StrPath]
"""For each path in the guest, the host's directory into which it is copied when the job ends."""


@dataclass(frozen=True)
class Job:
    """A command to run in a clone. With no command, the snapshot's main process is the job."""

    command: Sequence[str] = ()
    _: KW_ONLY
    input: str | None = None
    """What the guest's ready call returns as `input`."""
    timeout: float | None = None


def _run(
    snapshot: StrPath, job: Job, *, collect: Collect | None = None, **options: Unpack[CloneOptions]
) -> Steps[Result]:
    """Runs a job in a new clone of a snapshot directory or URL, and removes the clone."""
    return (yield from run_numbered(snapshot, job, None, collect or {}, options))


def run_numbered(
    snapshot: StrPath, job: Job, number: int | None, collect: Collect, options: CloneOptions
) -> Steps[Result]:
    """As `run`, for one of several jobs. `{i}` in the options stands for `number`."""
    flag, frames = input_frames(job.input)
    words = ["job", *flag, *flags(snapshot=snapshot_source(snapshot), number=number)]
    words += flags(timeout=job.timeout, collect_from=list(collect))
    words += flags(collect_into=[host_path(directory) for directory in collect.values()])
    if number is not None and frames and _fits_in_a_variable(frames[0]):
        words += option_flags(
            CloneOptions, {"env": {"CALVE_INPUT": job.input}}, escapes_number=True
        )
    words += option_flags(CloneOptions, options, escapes_number=number is None)
    stream = yield from _output.open_output(words + command_arguments(job.command), *frames)
    return (yield from _output.collect(stream))


def _fits_in_a_variable(text: bytes) -> bool:
    return len(text) <= _MAX_VARIABLE_BYTES and b"\0" not in text


def check_batch(
    jobs: Sequence[Job], concurrency: int | None, collect: Collect, options: CloneOptions
) -> None:
    """Raises a mistake once, before any job has run."""
    option_flags(CloneOptions, options)
    for job in jobs:
        command_arguments(job.command)
    if concurrency is not None and concurrency < 1:
        raise ValueError("concurrency must be at least 1")
    for directory in (os.fspath(it) for it in collect.values()):
        if len(jobs) > 1 and "{i}" not in directory.replace("{{i}}", ""):
            raise ValueError(f"collect needs {{i}} in {directory!r}, to keep the jobs' files apart")


def _run_batch(
    snapshot: StrPath,
    jobs: Iterable[Job],
    *,
    concurrency: int | None = None,
    collect: Collect | None = None,
    progress: bool = True,
    **options: Unpack[CloneOptions],
) -> Steps[list[Result]]:
    """Runs each job in a clone of its own, `concurrency` at a time, and returns results in order.

    If calve fails for one job, its result has the status 125 and the others go on. In the options
    and in `collect`, `{i}` is the job's number. `progress` draws a bar if stderr is a terminal.
    """
    jobs, paths, source = list(jobs), collect or {}, snapshot_source(snapshot)
    check_batch(jobs, concurrency, paths, options)
    given = flags(snapshot=source) + option_flags(CloneOptions, options)
    yield from ask(["job", "--check", *given])
    shows_bar = bool(progress and jobs and sys.stderr and sys.stderr.isatty())
    done = failed = 0

    def run_one(number: int, job: Job) -> Steps[Result]:
        nonlocal done, failed
        try:
            result = yield from run_numbered(source, job, number, paths, options)
        except CalveError as error:
            result = Result(exit_code=_OWN_FAILURE, stdout=b"", stderr=b"", error=str(error))
        done, failed = done + 1, failed + (result.exit_code != 0)
        if shows_bar:
            bar = ("#" * (done * _BAR_WIDTH // total)).ljust(_BAR_WIDTH, "-")
            _draw(f"calve: [{bar}] {done} of {total}" + (f", {failed} failed" if failed else ""))
        return result

    total, width = len(jobs), concurrency or len(os.sched_getaffinity(0))
    try:
        return (yield from gather((run_one(*it) for it in enumerate(jobs)), width))
    finally:
        if shows_bar:
            _draw("")


def _draw(line: str) -> None:
    print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)


run = blocking(_run)
run_async = awaitable(_run)
run_batch = blocking(_run_batch)
run_batch_async = awaitable(_run_batch)
name_operations(globals())
