"""Sandboxes that run until they are removed, or until the program that started them dies."""

import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any, Self, Unpack

from calve import _lifetime
from calve._options import (
    CloneOptions,
    CommandOptions,
    SandboxOptions,
    command_arguments,
    flags,
    host_path,
    option_flags,
    snapshot_source,
    variables,
)
from calve._program import (
    MAX_KEPT_BYTES,
    TIMED_OUT,
    CalveError,
    Result,
    StrPath,
    call,
    clones,
    failure,
    output,
    result,
)


@dataclass(frozen=True)
class Sandbox:
    """A handle to one sandbox. It never refers to a later sandbox that reuses the name.

    Leaving a `with` block removes the sandbox.
    """

    name: str
    id: str | None = field(default=None, hash=False)
    """As in `calve ps --json`. It is None only until a sandbox of the name has been found."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", self.name):
            raise ValueError(f"{self.name!r} is not the name of a sandbox")
        if self.id is None:
            self.info()
        elif not re.fullmatch(r"[A-Za-z0-9._-]+", self.id):
            raise ValueError(f"{self.id!r} is not the id of a sandbox")

    @staticmethod
    def create(
        command: Sequence[str] = (),
        *,
        rootfs: StrPath | None = None,
        image: str | None = None,
        kernel: StrPath | None = None,
        memory_mib: int | None = None,
        cpus: int | None = None,
        detach: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> "Sandbox":
        """Boots a sandbox, with `command` as its main process.

        Unless `detach` is set, the sandbox is removed if this process is killed. The same goes for
        clones and forks.
        """
        root = flags(rootfs=rootfs, image=image, kernel=kernel)
        given = root + flags(mem=memory_mib, cpus=cpus) + option_flags(SandboxOptions, options)
        arguments = ["--detach", "--print-id", *given, *command_arguments(command)]
        env, reaper = variables(options), None if detach else _lifetime.reaper()
        printed = output(call("run", *arguments, variables=env, fds=_reaper_flag(reaper)))
        name, _, id = printed.decode().strip().partition("@")
        return _adopt(name, id, reaper)

    @staticmethod
    def clone(
        snapshot: StrPath,
        *,
        input: str | None = None,
        detach: bool = False,
        **options: Unpack[CloneOptions],
    ) -> "Sandbox":
        """Restores a snapshot directory or URL. The guest's ready call returns `input`."""
        arguments = [*option_flags(CloneOptions, options), snapshot_source(snapshot)]
        env = variables(options, escapes_number=True)
        return _start_clones("clone", arguments, input, env, detach)[0]

    def fork(
        self,
        count: int,
        *,
        input: str | None = None,
        detach: bool = False,
        **options: Unpack[CloneOptions],
    ) -> "Sandboxes":
        """Starts `count` clones of the running sandbox. If any fails, none is kept."""
        given = flags(clones=count) + option_flags(CloneOptions, options)
        return _start_clones("fork", [*given, self._reference()], input, variables(options), detach)

    def exec(
        self,
        command: Sequence[str],
        *,
        stdin: bytes = b"",
        timeout: float | None = None,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command in the sandbox, and waits for it to end."""
        given = flags(timeout=timeout) + option_flags(CommandOptions, options)
        arguments, limit = [*given, self._reference(), *command_arguments(command)], MAX_KEPT_BYTES
        env = variables(options)
        process = call(
            "exec", *arguments, stdin=stdin, variables=env, with_status=True, limit=limit + 1
        )
        if not process.status_file:
            raise failure(process)
        truncated = max(len(process.stdout), len(process.stderr)) > limit
        outcome = json.loads(process.status_file)
        return result(outcome, process.stdout[:limit], process.stderr[:limit], truncated)

    def snapshot(
        self,
        folder: StrPath,
        *,
        parent: StrPath | None = None,
        when_ready: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Saves the sandbox to the directory `folder`. The sandbox keeps running.

        With a `parent` snapshot, only the memory that differs from it is stored. With `when_ready`,
        this first waits for a process in the guest to read `/run/calve/ready`, and raises
        `TimeoutError` if none has after `timeout` seconds.
        """
        if timeout is not None and not when_ready:
            raise ValueError("timeout needs when_ready")
        given = flags(output=folder, parent=parent, timeout=timeout)
        process = call(
            "snapshot", *given, *(["--when-ready"] if when_ready else []), self._reference()
        )
        if process.returncode == TIMED_OUT:
            raise TimeoutError(str(failure(process)))
        output(process)

    def copy_in(self, host: StrPath, guest: str) -> None:
        """Copies a file or a directory into the sandbox, as `cp -r` does."""
        output(call("cp", host_path(host), f"{self._reference()}:{guest}"))

    def copy_out(self, guest: str, host: StrPath) -> None:
        """Copies a file or a directory out of the sandbox, as `cp -r` does. Symlinks are kept."""
        output(call("cp", f"{self._reference()}:{guest}", host_path(host)))

    def write_bytes(self, guest: str, data: bytes) -> None:
        """Creates or replaces a file in the sandbox, and creates any missing parent directories."""
        length = f"--length={memoryview(data).nbytes}"
        output(call("fs", "write", length, "--", self._reference(), guest, stdin=data))

    def read_bytes(self, guest: str) -> bytes:
        """Reads a regular file in the sandbox."""
        return output(call("fs", "read", "--no-follow", "--", self._reference(), guest))

    def logs(self) -> bytes:
        """The output of the sandbox's main process so far."""
        return output(call("logs", self._reference()))

    def info(self) -> dict[str, Any] | None:
        """The sandbox's object in `calve ps --json`, or None once it is gone."""
        for info in json.loads(output(call("ps", "--json"))):
            if info["name"] == self.name and self.id in (None, info["id"]):
                object.__setattr__(self, "id", info["id"])
                return dict(info)
        return None

    def remove(self) -> None:
        """Stops and removes the sandbox, unless it is gone already."""
        if self.id is None and self.info() is None:
            return
        process = call("rm", self._reference())
        if process.returncode != 0 and self.info() is not None:
            raise failure(process)
        _lifetime.unregister(self._reference())

    def _reference(self) -> str:
        """`NAME@ID`, which never refers to another sandbox."""
        if self.id is None and self.info() is None:
            raise CalveError(f'there is no sandbox called "{self.name}"')
        return f"{self.name}@{self.id}"

    def __enter__(self) -> Self:
        _lifetime.mark_in_with_block(f"{self.name}@{self.id}")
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
        for sandbox in self:
            sandbox.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _reaper_flag(reaper: IO[bytes] | None) -> dict[str, int]:
    return {"reaper": reaper.fileno()} if reaper else {}


def _adopt(name: str, id: str, reaper: IO[bytes] | None) -> Sandbox:
    if reaper:
        _lifetime.register(f"{name}@{id}", reaper)
    return Sandbox(name, id)


def _start_clones(
    subcommand: str, arguments: list[str], input: str | None, env: bytes, detach: bool
) -> Sandboxes:
    reaper = None if detach else _lifetime.reaper()
    lines = clones(
        subcommand, "--detach", *arguments, input=input, variables=env, fds=_reaper_flag(reaper)
    )
    started = Sandboxes(_adopt(it["name"], it["id"], reaper) for it in lines if not it["error"])
    if errors := [line["error"] for line in lines if line["error"]]:
        started.remove()
        raise CalveError(errors[0])
    return started
