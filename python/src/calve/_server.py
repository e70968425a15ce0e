"""The background `calve serve-python`, which makes this process's calls.

A killed process cannot clean up, so the server also removes the sandboxes that this one owns.
"""

import atexit
import csv
import os
import select
import socket
import struct
import subprocess
import threading
import weakref
from pathlib import Path

from calve._errors import CalveError


def _installed_program() -> str | None:
    """The program from this package's own wheel, whose directory need not be in PATH."""
    site = Path(__file__).parent.parent
    for record in site.glob("calve-*.dist-info/RECORD"):
        for path, *_ in csv.reader(record.read_text().splitlines()):
            if path.endswith("/bin/calve") and (site / path).is_file():
                return str(site / path)
    return None


class Server:
    """It exits when this object is gone, which each call and each owned sandbox prevents."""

    def __init__(self) -> None:
        program = os.environ.get("CALVE_PROGRAM") or _installed_program() or "calve"
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)
        theirs.setblocking(True)
        _servers.add(self)
        command = [program, "serve-python", str(os.getpid())]
        try:
            with theirs:
                started = subprocess.run(
                    command, stdin=theirs.fileno(), capture_output=True, check=False
                )
        except OSError as error:
            raise CalveError(
                f"cannot run {program!r}, from CALVE_PROGRAM or PATH: {error.strerror}"
            ) from error
        if started.returncode != 0:
            message = started.stderr[-4096:].decode(errors="replace").strip()
            raise CalveError(
                f"{program!r}, which must be of this package's version, ended with status "
                f"{started.returncode}: {message}"
            )

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def has_ended(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return bool(poll.poll(0))

    def connect(self) -> socket.socket:
        """The socket for a new call."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                theirs.setblocking(True)
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", theirs.fileno())
                self._socket.sendmsg([b"\0"], [rights], socket.MSG_NOSIGNAL)
            except OSError as error:
                ours.close()
                raise CalveError(f"cannot reach calve's server: {error.strerror}") from error
        ours.setblocking(False)
        return ours


_lock = threading.RLock()
_servers: weakref.WeakSet[Server] = weakref.WeakSet()
_current: tuple[object, Server] | None = None

owners: dict[str, Server] = {}
"""By a sandbox's id, the server that removes it if this process dies."""


def current() -> Server:
    """A server that has this process's environment, directory and user, as a child would."""
    global _current
    directory = os.stat("/proc/self/cwd")
    context = dict(os.environ), directory.st_dev, directory.st_ino, os.geteuid(), os.getegid()
    with _lock:
        if _current is None or _current[0] != context or _current[1].has_ended():
            _current = context, Server()
        return _current[1]


def _close_all() -> None:
    global _current
    for server in list(_servers):
        server.close()
    owners.clear()
    _current = None


def _after_fork_in_child() -> None:
    """The parent process still owns the sandboxes, so the child forgets them."""
    global _lock
    _lock = threading.RLock()
    _close_all()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_after_fork_in_child)
