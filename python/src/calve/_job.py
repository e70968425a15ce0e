"""One piece of work in a clone that lasts no longer than it does."""

import base64
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Unpack

from calve import _program
from calve._options import SandboxOptions, flags, option_flags, snapshot_source, words
from calve._program import OWN_FAILURE, CalveError, Result, StrPath


@dataclass(frozen=True)
class Job:
    """A command. With none, the snapshot's main process carries on, and is the job."""

    command: Sequence[str] = ()
    _: KW_ONLY
    input: str | None = None
    """What the guest's ready call returns as `input`."""
    timeout: float | None = None


def run(snapshot: StrPath, job: Job, **options: Unpack[SandboxOptions]) -> Result:
    """Runs a job in a new clone of a snapshot folder or URL, and removes the clone."""
    chosen = flags(timeout=job.timeout) + option_flags(SandboxOptions, options)
    source = snapshot_source(snapshot)
    [line] = _program.clones("clone", *chosen, source, *words(job.command), input=job.input)
    if line["error"] and line["exit_code"] == OWN_FAILURE:
        raise CalveError(line["error"])
    # As `calve exec` has it after a timeout, or for a program that is missing.
    complaint = f"calve: {line['error']}\n".encode() if line["error"] else b""
    return Result(
        exit_code=line["exit_code"],
        stdout=_stream(line, "stdout"),
        stderr=_stream(line, "stderr") + complaint,
        truncated="stdout_truncated" in line or "stderr_truncated" in line,
    )


def _stream(line: dict[str, Any], name: str) -> bytes:
    exact = line.get(f"{name}_base64")
    return base64.b64decode(exact) if exact else str(line[name]).encode()
