"""One call on the server. `vmm/cli/src/commands/serve_python/call.rs` describes its frames."""

import json
import logging
import os
import select
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from calve import _server
from calve._errors import BY_KIND, CalveError
from calve._steps import Steps

_LENGTH_BYTES = 8
_FD_BYTES = 4


class Call:
    """Closing it before its end cancels it."""

    value: Any = None
    """The answer, once `receive` has returned None."""

    def __init__(self, server: _server.Server | None = None) -> None:
        self._pid: int | None = None
        self.server = server or _server.current()
        self._socket = self.server.connect()
        self._pid = os.getpid()

    def start(self, words: Sequence[str], *frames: bytes) -> Steps[None]:
        encoded = [os.fsencode(word) for word in words]
        if any(b"\0" in word for word in encoded):
            raise ValueError("an argument contains a NUL")
        for frame in b"\0".join(encoded) + b"\0", *frames:
            yield from self.send(frame)

    def send(self, frame: bytes) -> Steps[bool]:
        """Returns False if the server has hung up. `receive` then says why."""
        data = memoryview(frame).cast("B")
        for unsent in memoryview(len(data).to_bytes(_LENGTH_BYTES, "little")), data:
            while unsent:
                try:
                    unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
                except BlockingIOError:
                    yield {self._socket.fileno(): select.POLLOUT}
                except ConnectionError:
                    return False
        return True

    def receive(self) -> Steps[tuple[Any, bytes] | None]:
        """The next event with its bytes, or None at the end."""
        # Even if a frame is there, so that a flood of output cannot starve other tasks.
        yield {self._socket.fileno(): select.POLLIN}
        length = int.from_bytes((yield from self._read(_LENGTH_BYTES)), "little")
        line, _, data = (yield from self._read(length)).partition(b"\n")
        header = json.loads(line)
        if "event" in header:
            return header["event"], data
        for warning in header["warnings"]:
            logging.getLogger("calve").warning("%s", warning)
        if "error" in header:
            raise BY_KIND.get(header["kind"], CalveError)(header["error"])
        self.value = header["value"]
        return None

    def receive_fd(self) -> Steps[int]:
        """The fd that follows the event `fd`."""
        yield {self._socket.fileno(): select.POLLIN}
        space = socket.CMSG_SPACE(_FD_BYTES)
        _, messages, _, _ = self._socket.recvmsg(1, space, socket.MSG_CMSG_CLOEXEC)
        if not messages or not messages[0][2]:
            raise CalveError("this process has too many open files, or calve's server has ended")
        return int.from_bytes(messages[0][2], sys.byteorder)

    def finish(self) -> Steps[Any]:
        while (yield from self.receive()):
            pass
        return self.value

    def _read(self, length: int) -> Steps[bytes]:
        data = bytearray()
        while len(data) < length:
            try:
                part = self._socket.recv(min(length - len(data), 1 << 20))
            except BlockingIOError:
                yield {self._socket.fileno(): select.POLLIN}
                continue
            except ConnectionError:
                part = b""
            if not part:
                raise CalveError("calve's server ended during the call, or could not take it")
            data += part
        return bytes(data)

    def close(self) -> None:
        if self._pid is None:
            return
        # A forked child has a copy of the socket. That must neither hold up nor cancel the call.
        if self._pid == os.getpid():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._pid = None
        # A traceback that holds this call must not keep the server running.
        del self.server

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ask(words: Sequence[str], *frames: bytes, server: _server.Server | None = None) -> Steps[Any]:
    """Makes a whole call, and returns its answer."""
    with Call(server) as call:
        yield from call.start(words, *frames)
        return (yield from call.finish())


def download(words: Sequence[str]) -> Steps[bytes]:
    """Makes a whole call, and returns the bytes of its events."""
    parts = []
    with Call() as call:
        yield from call.start(words)
        while event := (yield from call.receive()):
            parts.append(event[1])
    return b"".join(parts)
