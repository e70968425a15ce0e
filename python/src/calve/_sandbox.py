"""Sandboxes that run until they are removed."""

import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, Unpack

from calve._options import (
    CommandOptions,
    SandboxOptions,
    flags,
    host_path,
    option_flags,
    snapshot_source,
    words,
)
from calve._program import (
    MAX_KEPT_BYTES,
    OWN_FAILURE,
    TIMED_OUT,
    CalveError,
    Result,
    StrPath,
    call,
    clones,
    failure,
    output,
)


@dataclass(frozen=True)
class Sandbox:
    """A handle to the sandbox of this name. Leaving a `with` block removes the sandbox."""

    name: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", self.name):
            raise ValueError(f"{self.name!r} is not the name of a sandbox")

    @staticmethod
    def create(
        command: Sequence[str] = (),
        *,
        rootfs: StrPath | None = None,
        image: str | None = None,
        kernel: StrPath | None = None,
        memory_mib: int | None = None,
        cpus: int | None = None,
        **options: Unpack[SandboxOptions],
    ) -> "Sandbox":
        """Boots a sandbox, with `command` as its main process."""
        root = flags(rootfs=rootfs, image=image, kernel=kernel)
        chosen = root + flags(mem=memory_mib, cpus=cpus) + option_flags(SandboxOptions, options)
        return Sandbox(output(call("run", "--detach", *chosen, *words(command))).decode().strip())

    @staticmethod
    def clone(
        snapshot: StrPath, *, input: str | None = None, **options: Unpack[SandboxOptions]
    ) -> "Sandbox":
        """Restores a snapshot folder or URL. The guest's ready call returns `input`."""
        chosen = option_flags(SandboxOptions, options)
        return _adopt(clones("clone", "-d", *chosen, snapshot_source(snapshot), input=input))[0]

    def fork(
        self, count: int, *, input: str | None = None, **options: Unpack[SandboxOptions]
    ) -> "Sandboxes":
        """Makes copies of it as it is now: all of them, or none."""
        chosen = flags(clones=count) + option_flags(SandboxOptions, options)
        return _adopt(clones("fork", "-d", *chosen, self.name, input=input))

    def exec(
        self,
        command: Sequence[str],
        *,
        stdin: bytes = b"",
        timeout: float | None = None,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command to its end."""
        chosen = flags(timeout=timeout) + option_flags(CommandOptions, options)
        limit = MAX_KEPT_BYTES
        process = call("exec", *chosen, self.name, *words(command), stdin=stdin, limit=limit)
        # A guest's command can give this status too, but then calve has said nothing.
        has_complained = b"calve: " in process.stderr or b"'--help'" in process.stderr
        if process.returncode < 0 or (process.returncode == OWN_FAILURE and has_complained):
            raise failure(process)
        return Result(
            exit_code=process.returncode,
            stdout=process.stdout[:limit],
            stderr=process.stderr[:limit],
            truncated=max(len(process.stdout), len(process.stderr)) > limit,
        )

    def snapshot(
        self,
        folder: StrPath,
        *,
        parent: StrPath | None = None,
        when_ready: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Saves it, and lets it carry on. With a `parent`, only the RAM that differs is stored.

        With `when_ready` it first waits for a process in it to make the ready call, and raises
        `TimeoutError` after `timeout` seconds of that.
        """
        if timeout is not None and not when_ready:
            raise ValueError("timeout needs when_ready")
        chosen = flags(output=folder, parent=parent, timeout=timeout)
        process = call("snapshot", *chosen, *(["--when-ready"] if when_ready else []), self.name)
        if process.returncode == TIMED_OUT:
            raise TimeoutError(str(failure(process)))
        output(process)

    def copy_in(self, host: StrPath, guest: str) -> None:
        """Copies a file or a folder into it, as `cp -r` does."""
        output(call("cp", host_path(host), f"{self.name}:{guest}"))

    def copy_out(self, guest: str, host: StrPath) -> None:
        """Copies a file or a folder out of it, as `cp -r` does: a link stays a link."""
        output(call("cp", f"{self.name}:{guest}", host_path(host)))

    def write_bytes(self, guest: str, data: bytes) -> None:
        """Creates or replaces a file in it."""
        with tempfile.TemporaryDirectory() as folder:
            # By its own name into its folder, because a copy onto a folder would go inside.
            file = Path(folder, Path(guest).name)
            file.write_bytes(data)
            file.chmod(0o644)
            self.copy_in(file, f"{Path(guest).parent}/.")

    def read_bytes(self, guest: str) -> bytes:
        """Reads a regular file in it."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "file")
            self.copy_out(guest, file)
            # Here, a guest's link would lead to a file of the host's.
            if file.is_symlink() or not file.is_file():
                raise CalveError(f"{guest!r} is not a regular file")
            return file.read_bytes()

    def logs(self) -> bytes:
        """What its main process has written."""
        return output(call("logs", self.name))

    def info(self) -> dict[str, Any] | None:
        """Its object in `calve ps --json`, or None once it is gone."""
        listed = json.loads(output(call("ps", "--json")))
        return next((info for info in listed if info["name"] == self.name), None)

    def remove(self) -> None:
        """Stops and removes it, unless it is gone already."""
        process = call("rm", self.name)
        if process.returncode != 0 and self.info() is not None:
            raise failure(process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Sandboxes(tuple[Sandbox, ...]):
    """Several sandboxes. Leaving a `with` block removes them all."""

    def remove(self) -> None:
        """Removes each, even if another cannot be removed."""
        with ExitStack() as stack:
            for sandbox in self:
                stack.push(sandbox)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _adopt(lines: list[dict[str, Any]]) -> Sandboxes:
    started = Sandboxes(Sandbox(line["name"]) for line in lines if not line["error"])
    if errors := [line["error"] for line in lines if line["error"]]:
        started.remove()
        raise CalveError(errors[0])
    return started
