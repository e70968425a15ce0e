"""Runs the `calve` program, and tells its failures from a guest's."""

import json
import logging
import os
import selectors
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

StrPath = str | os.PathLike[str]
Process = subprocess.CompletedProcess[bytes]

TIMED_OUT = 124
OWN_FAILURE = 125
MAX_KEPT_BYTES = 16 << 20
"""Of each stream of a command, as with `calve clone --json`."""
KEPT_END_BYTES = 4096


class CalveError(Exception):
    """calve could not do what was asked. A guest's command that fails is a `Result` instead."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a guest's command ended."""

    exit_code: int
    """Its own; 120 to 123 if the guest ended under it; 124 after a timeout; 126 or 127 if it could
    not be run; 128 + N after signal N."""
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    """Whether it wrote more to a stream than the 16 MiB that are kept."""


def call(*arguments: str, stdin: bytes = b"", limit: int = sys.maxsize) -> Process:
    """Runs calve, whatever its status, and keeps the first `limit` bytes and the end of each
    stream. A complaint of its own comes last.
    """
    program, pipe = os.environ.get("CALVE_PROGRAM") or "calve", subprocess.PIPE
    try:
        process = subprocess.Popen([program, *arguments], stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise CalveError(
            f"cannot run {program!r}, from CALVE_PROGRAM or PATH: {error.strerror}"
        ) from error
    with process:
        try:
            stdout, stderr = _exchange(process, stdin, limit)
            return subprocess.CompletedProcess(arguments, process.wait(), stdout, stderr)
        except BaseException:
            process.kill()
            raise


def _exchange(process: subprocess.Popen[bytes], data: bytes, limit: int) -> list[bytes]:
    """As `communicate`, which has no limit."""
    assert process.stdin
    kept = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr) if pipe}
    unsent = memoryview(data)
    os.set_blocking(process.stdin.fileno(), False)
    with selectors.PollSelector() as selector:
        selector.register(process.stdin, selectors.EVENT_WRITE)
        for fd in kept:
            selector.register(fd, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                if key.fd not in kept:
                    try:
                        unsent = unsent[os.write(key.fd, unsent) :]
                    except BrokenPipeError:
                        unsent = unsent[:0]
                    if not unsent:
                        selector.unregister(key.fd)
                        process.stdin.close()
                elif chunk := os.read(key.fd, 1 << 16):
                    kept[key.fd] += chunk
                    del kept[key.fd][limit:-KEPT_END_BYTES]
                else:
                    selector.unregister(key.fd)
    return [bytes(stream) for stream in kept.values()]


def failure(process: Process) -> CalveError:
    """The error for a run of calve that went wrong."""
    message = process.stderr[-KEPT_END_BYTES:].decode(errors="replace")
    message = message.strip().removeprefix("calve: ")
    return CalveError(message or f"calve ended with status {process.returncode}")


def output(process: Process) -> bytes:
    """What a run that had to succeed has printed."""
    if process.returncode != 0:
        raise failure(process)
    _log_warnings(process)
    return process.stdout


def clones(*arguments: str, input: str | None) -> list[dict[str, Any]]:
    """Runs `calve clone` or `calve fork`, and returns the JSON of each clone, by number."""
    subcommand, *rest = arguments
    # On standard input it stays out of the process list, and `{i}` in it stays as it is.
    source = [] if input is None else ["--input-file=-"]
    process = call(subcommand, "--json", *source, *rest, stdin=(input or "").encode())
    if process.returncode < 0 or not process.stdout:
        raise failure(process)
    _log_warnings(process)
    return sorted(map(json.loads, process.stdout.splitlines()), key=lambda line: line["index"])


def _log_warnings(process: Process) -> None:
    for line in process.stderr.decode(errors="replace").splitlines():
        logging.getLogger("calve").warning("%s", line)
