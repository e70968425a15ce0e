"""A sandbox's published ports, and streams to its guest's servers."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass

from calve._call import Call
from calve._steps import Steps


@dataclass(frozen=True)
class Port:
    """A TCP port on the host that leads to one in a guest."""

    address: str
    port: int
    guest_port: int


def open_socket(words: Sequence[str]) -> Steps[socket.socket]:
    """Makes a call whose first event brings a connected socket."""
    with Call() as call:
        yield from call.start(words)
        yield from call.receive()
        connected = socket.socket(fileno=(yield from call.receive_fd()))
        try:
            yield from call.finish()
        except BaseException:
            connected.close()
            raise
        return connected
