"""Sandboxes that run until they are removed, or until the program that started them dies."""

import asyncio
import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack, cast

from calve import _lifetime
from calve._call import ask, download
from calve._errors import CalveError, SandboxNotFoundError
from calve._files import AsyncFiles, Files
from calve._options import (
    CloneOptions,
    CommandOptions,
    SandboxOptions,
    StrPath,
    UpdateOptions,
    command_arguments,
    flags,
    host_path,
    input_frames,
    label_flags,
    option_flags,
    snapshot_source,
)
from calve._output import OnOutput, OutputStream, Result, collect, open_output
from calve._ports import Port, open_socket
from calve._process import AsyncProcess, Process
from calve._secret import Secret, secret_flags
from calve._steps import Operations, Steps, awaitable, blocking, run_blocking, run_in_loop
from calve._stream import Stream, open_call

ProcessT = TypeVar("ProcessT")
GroupT = TypeVar("GroupT")
SandboxT = TypeVar("SandboxT")


class Sandboxes(tuple["Sandbox", ...]):
    """Several sandboxes. Leaving a `with` block removes them all."""

    def remove(self) -> None:
        """Removes each, even if another cannot be removed."""
        run_blocking(remove_all(self))

    def __enter__(self) -> Self:
        for sandbox in self:
            _lifetime.mark_in_with_block(sandbox.id)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class AsyncSandboxes(tuple["AsyncSandbox", ...]):
    """Several sandboxes. Leaving an `async with` block removes them all."""

    async def remove(self) -> None:
        """Removes each, even if another cannot be removed."""
        await run_in_loop(remove_all(self))

    async def __aenter__(self) -> Self:
        for sandbox in self:
            _lifetime.mark_in_with_block(sandbox.id)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.remove()


def remove_all(sandboxes: "Iterable[BaseSandbox[Any, Any]]") -> Steps[None]:
    errors = []
    for sandbox in sandboxes:
        try:
            yield from sandbox._remove()
        except CalveError as error:
            errors.append(error)
    if errors:
        raise errors[0]


@dataclass(frozen=True)
class BaseSandbox(Operations, Generic[ProcessT, GroupT]):
    """Every operation, as steps. `Sandbox` and `AsyncSandbox` give them their public names."""

    name: str
    id: str | None = field(default=None, hash=False)
    """As in `calve ps --json`. It is None only until a sandbox of the name has been found."""

    _process_type: ClassVar[Callable[..., object]]
    _group_type: ClassVar[Callable[..., object]]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", self.name):
            raise ValueError(f"{self.name!r} is not the name of a sandbox")
        if self.id is not None and not re.fullmatch(r"[A-Za-z0-9._-]+", self.id):
            raise ValueError(f"{self.id!r} is not the id of a sandbox")

    def _target(self) -> str:
        return self.name if self.id is None else f"{self.name}@{self.id}"

    def _find(self) -> Steps[None]:
        if self.id is None and (yield from self._info()) is None:
            raise SandboxNotFoundError(f'there is no sandbox called "{self.name}"')

    def _words(self, operation: str, **options: object) -> Steps[list[str]]:
        """A request on `NAME@ID`, which never refers to another sandbox."""
        yield from self._find()
        return ["on", self._target(), operation, *flags(**options)]

    def _ask(self, operation: str, **options: object) -> Steps[Any]:
        return (yield from ask((yield from self._words(operation, **options))))

    def _new_process(self, found: Mapping[str, Any]) -> ProcessT:
        return cast(ProcessT, type(self)._process_type(self._target(), found["id"], found["pid"]))

    def _fork(
        self,
        count: int,
        *,
        input: str | None = None,
        detach: bool = False,
        **options: Unpack[CloneOptions],
    ) -> Steps[GroupT]:
        """Starts `count` clones of the running sandbox. If any fails, none is kept."""
        yield from self._find()
        given = flags(parent=self._target(), count=count) + option_flags(CloneOptions, options)
        started = yield from start_clones(given, input, detach)
        return cast(GroupT, type(self)._group_type(type(self)(*it[:2]) for it in started))

    def _exec(
        self,
        command: Sequence[str],
        *,
        stdin: bytes = b"",
        timeout: float | None = None,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        **options: Unpack[CommandOptions],
    ) -> Steps[Result]:
        """Runs a command, and waits for it to end. Ctrl-C or a cancellation kills it."""
        stream = yield from self._stream(command, stdin=stdin, timeout=timeout, **options)
        return (yield from collect(stream, on_stdout, on_stderr))

    def _stream(
        self,
        command: Sequence[str],
        *,
        stdin: bytes = b"",
        timeout: float | None = None,
        **options: Unpack[CommandOptions],
    ) -> Steps[OutputStream]:
        """Starts a command, and returns its output as it comes. Closing that kills it."""
        given = option_flags(CommandOptions, options) + command_arguments(command)
        words = yield from self._words("exec", timeout=timeout)
        return (yield from open_output(words + given, stdin))

    def _spawn(
        self,
        command: Sequence[str],
        *,
        terminal: tuple[int, int] | None = None,
        tag: str | None = None,
        timeout: float | None = None,
        **options: Unpack[CommandOptions],
    ) -> Steps[ProcessT]:
        """Starts a process that runs on by itself, with a `terminal` of (rows, columns) or none."""
        rows, columns = terminal or (None, None)
        given = option_flags(CommandOptions, options) + command_arguments(command)
        words = yield from self._words(
            "spawn", rows=rows, columns=columns, tag=tag, timeout=timeout
        )
        return self._new_process((yield from ask(words + given)))

    def _process(self, id: int) -> Steps[ProcessT]:
        """The detached process with this id."""
        words = yield from self._words("process")
        return self._new_process((yield from ask([*words, f"{id:d}", "info"])))

    def _processes(self, *, tag: str | None = None) -> Steps[list[ProcessT]]:
        """The detached processes, with those that have ended, or only those with a `tag`."""
        found = yield from self._ask("processes")
        return [self._new_process(it) for it in found if tag in (None, it["tag"])]

    def _snapshot(
        self,
        folder: StrPath,
        *,
        parent: StrPath | None = None,
        when_ready: bool = False,
        timeout: float | None = None,
    ) -> Steps[None]:
        """Saves the sandbox to the directory `folder`. The sandbox keeps running.

        With a `parent` snapshot, only the memory that differs from it is stored. With `when_ready`,
        this first waits for a process in the guest to read `/run/calve/ready`, and raises
        `TimeoutError` if none has after `timeout` seconds.
        """
        if timeout is not None and not when_ready:
            raise ValueError("timeout needs when_ready")
        yield from self._ask(
            "snapshot", output=folder, parent=parent, when_ready=when_ready, timeout=timeout
        )

    def _suspend(self, *, to: str | None = None) -> Steps[None]:
        """Saves the sandbox and ends its VM. Any use of its guest resumes it.

        With a store's URL as `to`, it is also pushed there, for `resume_from` on any host.
        """
        yield from self._ask("suspend", to=to)

    def _resume(self) -> Steps[None]:
        """Lets a suspended sandbox go on."""
        yield from self._ask("resume")

    def _start(self, command: Sequence[str] = ()) -> Steps[None]:
        """Boots a sandbox that has stopped, on its own disk, with `command` as its main process."""
        yield from ask((yield from self._words("start")) + command_arguments(command))

    def _give_secrets(self, secrets: Sequence[str | Secret]) -> Steps[None]:
        """Gives a suspended sandbox its secrets' values: new ones, or the same after a reboot."""
        yield from ask((yield from self._words("give-secrets")) + secret_flags(secrets))

    def _checkpoint(self, tag: str) -> Steps[dict[str, Any]]:
        """Saves this instant to roll back to, and returns its object in `checkpoints`."""
        return dict((yield from self._ask("checkpoint", tag=tag)))

    def _rollback(self, tag: str) -> Steps[None]:
        """Puts the RAM, processes and disk back as they were at a checkpoint."""
        yield from self._ask("rollback", tag=tag)

    def _checkpoints(self) -> Steps[list[dict[str, Any]]]:
        """The objects in `calve checkpoint --list --json`, oldest first."""
        return list((yield from self._ask("checkpoints")))

    def _delete_checkpoint(self, tag: str) -> Steps[None]:
        """Deletes a checkpoint, and frees what nothing else needs."""
        yield from self._ask("delete-checkpoint", tag=tag)

    def _copy_in(self, host: StrPath, guest: str) -> Steps[None]:
        """Copies a file or a directory into the sandbox, as `cp -r` does."""
        yield from self._ask("copy-in", host=host_path(host), guest=guest)

    def _copy_out(self, guest: str, host: StrPath) -> Steps[None]:
        """Copies a file or a directory out of the sandbox, as `cp -r` does. Symlinks are kept."""
        yield from self._ask("copy-out", host=host_path(host), guest=guest)

    def _write_bytes(self, guest: str, data: bytes) -> Steps[None]:
        """Creates or replaces a file in the sandbox, and creates any missing parent directories."""
        yield from ask((yield from self._words("write-file", guest=guest)), data)

    def _read_bytes(self, guest: str) -> Steps[bytes]:
        """Reads a regular file in the sandbox."""
        return (yield from download((yield from self._words("read-file", guest=guest))))

    def _ports(self) -> Steps[list[Port]]:
        """Its published ports."""
        return [Port(**port) for port in (yield from self._ask("info"))["ports"]]

    def _publish(
        self, guest_port: int, *, port: int = 0, address: str = "127.0.0.1"
    ) -> Steps[Port]:
        """Forwards a TCP port on the host to the guest. By default it takes any that is free."""
        added = yield from self._ask("publish", address=address, port=port, guest_port=guest_port)
        return Port(**added)

    def _unpublish(self, port: Port | int) -> Steps[None]:
        """Stops forwarding a port of the host's. Connections that are open go on."""
        host = f"{port.address}:{port.port}" if isinstance(port, Port) else port
        yield from self._ask("unpublish", host=host)

    def _open_connection(
        self, guest_port: int, *, timeout: float | None = None
    ) -> Steps[socket.socket]:
        """Connects to a TCP server in the guest, with no network and no published port."""
        words = yield from self._words("connect", guest_port=guest_port, timeout=timeout)
        return (yield from open_socket(words))

    def _logs(self, *, console: bool = False, denied: bool = False) -> Steps[bytes]:
        """The main process's output so far, or the `console`'s, or what the network `denied`."""
        words = yield from self._words("logs", console=console, denied=denied)
        return (yield from download(words))

    def _follow_logs(self, *, console: bool = False, denied: bool = False) -> Steps[Stream[bytes]]:
        """The same, and then what follows until that process ends or the sandbox stops."""
        words = yield from self._words("logs", console=console, denied=denied, follow=True)
        call, _ = yield from open_call(words)
        return Stream(call, lambda _, data: data)

    def _info(self) -> Steps[dict[str, Any] | None]:
        """The sandbox's object in `calve ps --json`, or None once it is gone."""
        try:
            info = yield from ask(["on", self._target(), "info"])
        except SandboxNotFoundError:
            return None
        object.__setattr__(self, "id", info["id"])
        return dict(info)

    def _stats(self, *, guest: bool = False) -> Steps[dict[str, Any]]:
        """The sandbox's object in `calve stats --json`. `guest` also asks how full the guest is."""
        return dict((yield from self._ask("stats", guest=guest)))

    def _update(self, **changes: Unpack[UpdateOptions]) -> Steps[None]:
        """Changes its limits, time to live, labels or rules. If it fails, nothing has changed."""
        yield from ask((yield from self._words("update")) + option_flags(UpdateOptions, changes))

    def _rename(self, name: str) -> Steps[None]:
        """Gives it another name. Every handle keeps working, and keeps the old one as `name`."""
        yield from self._ask("rename", name=name)

    def _wait(self, timeout: float | None = None) -> Steps[dict[str, Any]]:
        """Waits until its main process has ended or it has stopped, and returns its `info`."""
        return dict((yield from self._ask("wait", timeout=timeout)))

    def _remove(self) -> Steps[None]:
        """Stops and removes the sandbox, unless it is gone already."""
        with suppress(SandboxNotFoundError):
            yield from self._ask("remove")
        if self.id:
            yield from _lifetime.release([self.id])


@dataclass(frozen=True)
class _Factory(Generic[SandboxT]):
    """The operations that make handles."""

    handle: Callable[[str, str | None], SandboxT]

    def create(
        self,
        command: Sequence[str] = (),
        *,
        rootfs: StrPath | None = None,
        image: str | None = None,
        kernel: StrPath | None = None,
        memory_mib: int | None = None,
        cpus: int | None = None,
        disk_size_mib: int | None = None,
        detach: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> Steps[SandboxT]:
        """Boots a sandbox, with `command` as its main process.

        Unless `detach` is set, the sandbox is removed if this process is killed. The same goes for
        clones and forks.
        """
        words = ["create", "--detach", *flags(rootfs=rootfs, image=image, kernel=kernel)]
        words += flags(memory_mib=memory_mib, cpus=cpus, disk_size_mib=disk_size_mib)
        words += option_flags(SandboxOptions, options) + command_arguments(command)
        [started] = yield from _lifetime.start(words, [], detach)
        return self.handle(started[0], started[1])

    def clone(
        self,
        snapshot: StrPath,
        *,
        input: str | None = None,
        detach: bool = False,
        **options: Unpack[CloneOptions],
    ) -> Steps[SandboxT]:
        """Restores a snapshot directory or URL. The guest's ready call returns `input`."""
        given = flags(snapshot=snapshot_source(snapshot))
        given += option_flags(CloneOptions, options, escapes_number=True)
        [started] = yield from start_clones(given, input, detach)
        return self.handle(started[0], started[1])

    def resume_from(
        self, url: str, *, detach: bool = False, **options: Unpack[SandboxOptions]
    ) -> Steps[SandboxT]:
        """Lets a sandbox go on from where `suspend` pushed it. Give its ports and shares again."""
        given = flags(snapshot=snapshot_source(url), resume=True)
        given += option_flags(SandboxOptions, options, escapes_number=True)
        [started] = yield from start_clones(given, None, detach)
        return self.handle(started[0], started[1])

    def connect(self, name: str) -> Steps[SandboxT]:
        """The sandbox that has this name at present, or else `SandboxNotFoundError`."""
        found: BaseSandbox[None, None] = BaseSandbox(name)
        yield from found._find()
        return self.handle(name, found.id)

    def list(self, *, labels: Mapping[str, str | None] | None = None) -> Steps[list[SandboxT]]:
        """The sandboxes that have all these labels, oldest first. None stands for any value."""
        found = yield from ask(["list", *label_flags(labels or {})])
        return [self.handle(info["name"], info["id"]) for info in found]


def start_clones(given: list[str], input: str | None, detach: bool) -> Steps[list[list[str]]]:
    flag, frames = input_frames(input)
    return _lifetime.start(["clone", "--detach", *flag, *given], frames, detach)


_Blocking = BaseSandbox[Process, Sandboxes]
_Async = BaseSandbox[AsyncProcess, AsyncSandboxes]
_blocking_factory: "_Factory[Sandbox]" = _Factory(lambda name, id: Sandbox(name, id))
_async_factory: "_Factory[AsyncSandbox]" = _Factory(lambda name, id: AsyncSandbox(name, id))


class Sandbox(_Blocking):
    """A handle to one sandbox. It never refers to a later sandbox that reuses the name.

    Leaving a `with` block removes the sandbox.
    """

    _process_type = Process
    _group_type = Sandboxes

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.id is None:
            self.info()

    @property
    def files(self) -> Files:
        return Files(self._target())

    def __enter__(self) -> Self:
        _lifetime.mark_in_with_block(self.id)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    create = staticmethod(blocking(_blocking_factory.create))
    clone = staticmethod(blocking(_blocking_factory.clone))
    resume_from = staticmethod(blocking(_blocking_factory.resume_from))
    connect = staticmethod(blocking(_blocking_factory.connect))
    list = staticmethod(blocking(_blocking_factory.list))
    fork = blocking(_Blocking._fork)
    exec = blocking(_Blocking._exec)
    stream = blocking(_Blocking._stream)
    spawn = blocking(_Blocking._spawn)
    process = blocking(_Blocking._process)
    processes = blocking(_Blocking._processes)
    snapshot = blocking(_Blocking._snapshot)
    suspend = blocking(_Blocking._suspend)
    resume = blocking(_Blocking._resume)
    start = blocking(_Blocking._start)
    give_secrets = blocking(_Blocking._give_secrets)
    checkpoint = blocking(_Blocking._checkpoint)
    rollback = blocking(_Blocking._rollback)
    checkpoints = blocking(_Blocking._checkpoints)
    delete_checkpoint = blocking(_Blocking._delete_checkpoint)
    copy_in = blocking(_Blocking._copy_in)
    copy_out = blocking(_Blocking._copy_out)
    write_bytes = blocking(_Blocking._write_bytes)
    read_bytes = blocking(_Blocking._read_bytes)
    ports = blocking(_Blocking._ports)
    publish = blocking(_Blocking._publish)
    unpublish = blocking(_Blocking._unpublish)
    open_connection = blocking(_Blocking._open_connection)
    logs = blocking(_Blocking._logs)
    follow_logs = blocking(_Blocking._follow_logs)
    info = blocking(_Blocking._info)
    stats = blocking(_Blocking._stats)
    update = blocking(_Blocking._update)
    rename = blocking(_Blocking._rename)
    wait = blocking(_Blocking._wait)
    remove = blocking(_Blocking._remove)


class AsyncSandbox(_Async):
    """As `Sandbox`, with coroutines for asyncio. Leaving an `async with` block removes it."""

    _process_type = AsyncProcess
    _group_type = AsyncSandboxes

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._target())

    async def __aenter__(self) -> Self:
        _lifetime.mark_in_with_block(self.id)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.remove()

    async def open_connection(
        self, guest_port: int, *, timeout: float | None = None
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connects to a TCP server in the guest, as `asyncio.open_connection` does."""
        connected = await run_in_loop(self._open_connection(guest_port, timeout=timeout))
        return await asyncio.open_connection(sock=connected)

    create = staticmethod(awaitable(_async_factory.create))
    clone = staticmethod(awaitable(_async_factory.clone))
    resume_from = staticmethod(awaitable(_async_factory.resume_from))
    connect = staticmethod(awaitable(_async_factory.connect))
    list = staticmethod(awaitable(_async_factory.list))
    fork = awaitable(_Async._fork)
    exec = awaitable(_Async._exec)
    stream = awaitable(_Async._stream)
    spawn = awaitable(_Async._spawn)
    process = awaitable(_Async._process)
    processes = awaitable(_Async._processes)
    snapshot = awaitable(_Async._snapshot)
    suspend = awaitable(_Async._suspend)
    resume = awaitable(_Async._resume)
    start = awaitable(_Async._start)
    give_secrets = awaitable(_Async._give_secrets)
    checkpoint = awaitable(_Async._checkpoint)
    rollback = awaitable(_Async._rollback)
    checkpoints = awaitable(_Async._checkpoints)
    delete_checkpoint = awaitable(_Async._delete_checkpoint)
    copy_in = awaitable(_Async._copy_in)
    copy_out = awaitable(_Async._copy_out)
    write_bytes = awaitable(_Async._write_bytes)
    read_bytes = awaitable(_Async._read_bytes)
    ports = awaitable(_Async._ports)
    publish = awaitable(_Async._publish)
    unpublish = awaitable(_Async._unpublish)
    logs = awaitable(_Async._logs)
    follow_logs = awaitable(_Async._follow_logs)
    info = awaitable(_Async._info)
    stats = awaitable(_Async._stats)
    update = awaitable(_Async._update)
    rename = awaitable(_Async._rename)
    wait = awaitable(_Async._wait)
    remove = awaitable(_Async._remove)
