"""A guest's files, one path at a time."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from calve._call import Call, ask
from calve._errors import GuestNotFoundError
from calve._options import flags
from calve._steps import Operations, Steps, awaitable, blocking
from calve._stream import Stream, open_call

_FRAME_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """A path in a guest, and not what a symlink there leads to. Its text may hold anything."""

    path: str
    type: Literal["file", "directory", "symlink", "special"]
    size: int
    mode: int
    uid: int
    gid: int
    modified: float
    link_target: str | None


@dataclass(frozen=True)
class Change:
    """One change within a watched directory."""

    event: Literal[
        "created", "modified", "removed", "moved_from", "moved_to", "attributes", "overflow"
    ]
    path: str
    """Relative to the directory, which is itself `.`."""
    is_directory: bool


def _file_info(entry: dict[str, Any]) -> FileInfo:
    for name in "path", "link_target":
        if exact := entry.get(f"{name}_base64"):
            entry[name] = os.fsdecode(base64.b64decode(exact))
    return FileInfo(**{name: entry[name] for name in FileInfo.__dataclass_fields__})


@dataclass(frozen=True)
class BaseFiles(Operations):
    _sandbox: str
    _user: str | None = None

    def as_user(self, user: str) -> Self:
        """The same files, with no more than the rights of this user of the guest."""
        return type(self)(self._sandbox, user)

    def _words(self, path: str, operation: str, **options: object) -> list[str]:
        target = flags(path=path, user=self._user)
        return ["on", self._sandbox, "file", *target, operation, *flags(**options)]

    def _stat(self, path: str) -> Steps[FileInfo]:
        """Describes a path, without following a final symlink."""
        return _file_info((yield from ask(self._words(path, "stat"))))

    def _exists(self, path: str) -> Steps[bool]:
        """Whether anything is at the path, even a symlink that dangles."""
        try:
            yield from self._stat(path)
        except GuestNotFoundError:
            return False
        return True

    def _list(self, path: str, *, depth: int = 1) -> Steps[list[FileInfo]]:
        """Describes a directory's entries by name, down to `depth` levels."""
        entries = []
        with Call() as call:
            yield from call.start([*self._words(path, "list"), "--", str(depth)])
            while event := (yield from call.receive()):
                entries.append(_file_info(event[0]))
        return entries

    def _mkdir(self, path: str, *, parents: bool = False) -> Steps[None]:
        """Makes a directory. With `parents` it makes those that lead to it, and it may exist."""
        yield from ask(self._words(path, "mkdir", parents=parents))

    def _rename(self, path: str, to: str) -> Steps[None]:
        """Renames in one step, and replaces a file or an empty directory at `to`."""
        yield from ask(self._words(path, "rename", to=to))

    def _symlink(self, target: str, link: str) -> Steps[None]:
        """Makes `link` a symlink that holds `target`."""
        yield from ask(self._words(link, "symlink", target=target))

    def _remove(self, path: str, *, recursive: bool = False) -> Steps[None]:
        """Removes a file, a symlink or an empty directory, or with `recursive` a whole tree."""
        yield from ask(self._words(path, "remove", recursive=recursive))

    def _read(
        self, path: str, *, offset: int = 0, length: int | None = None
    ) -> Steps[Stream[bytes]]:
        """A regular file in pieces. The guest decides how many, unless you give a `length`."""
        call, _ = yield from open_call(self._words(path, "read", offset=offset, length=length))
        return Stream(call, lambda _, data: data)

    def _write(
        self,
        path: str,
        content: bytes | Iterable[bytes],
        *,
        append: bool = False,
        mode: int | None = None,
    ) -> Steps[None]:
        """Writes a file, and makes any missing directories. It replaces one only when complete."""
        pieces = [content] if isinstance(content, bytes | bytearray | memoryview) else content
        views = (memoryview(piece).cast("B") for piece in pieces)
        frames = (
            bytes(view[start : start + _FRAME_BYTES])
            for view in views
            for start in range(0, len(view), _FRAME_BYTES)
        )
        with Call() as call:
            yield from call.start(self._words(path, "write", append=append, mode=mode))
            for frame in frames:
                if not (yield from call.send(frame)):
                    break
            yield from call.send(b"")
            yield from call.finish()

    def _watch(self, path: str, *, recursive: bool = False) -> Steps[Stream[Change]]:
        """The changes within a directory from when this returns, until the directory is gone."""
        call, _ = yield from open_call(self._words(path, "watch", recursive=recursive))
        return Stream(
            call, lambda event, name: Change(event[0], os.fsdecode(name) or ".", event[1])
        )


class Files(BaseFiles):
    """A guest's files. A relative path starts from the sandbox's `workdir`."""

    stat = blocking(BaseFiles._stat)
    exists = blocking(BaseFiles._exists)
    list = blocking(BaseFiles._list)
    mkdir = blocking(BaseFiles._mkdir)
    rename = blocking(BaseFiles._rename)
    symlink = blocking(BaseFiles._symlink)
    remove = blocking(BaseFiles._remove)
    read = blocking(BaseFiles._read)
    write = blocking(BaseFiles._write)
    watch = blocking(BaseFiles._watch)


class AsyncFiles(BaseFiles):
    """As `Files`, with coroutines."""

    stat = awaitable(BaseFiles._stat)
    exists = awaitable(BaseFiles._exists)
    list = awaitable(BaseFiles._list)
    mkdir = awaitable(BaseFiles._mkdir)
    rename = awaitable(BaseFiles._rename)
    symlink = awaitable(BaseFiles._symlink)
    remove = awaitable(BaseFiles._remove)
    read = awaitable(BaseFiles._read)
    write = awaitable(BaseFiles._write)
    watch = awaitable(BaseFiles._watch)
