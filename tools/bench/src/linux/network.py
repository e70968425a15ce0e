"""The guest's side of the network rows. It prints the figure that its first argument names."""

import resource
import socket
import sys
import time
from collections.abc import Callable

job, server, amount = sys.argv[1], (sys.argv[2], int(sys.argv[3])), int(sys.argv[4])
chunk = memoryview(bytearray(1 << 20))


def connect(request: bytes = b"") -> socket.socket:
    connection = socket.socket()
    connection.connect(server)
    if request:
        connection.sendall(request)
    return connection


def rate(step: Callable[[], float], finish: Callable[[], object] = lambda: None) -> float:
    """Repeats `step` for `amount` milliseconds, and returns the sum of its results per second."""
    start, total = time.monotonic(), 0.0
    while time.monotonic() < start + amount / 1000:
        total += step()
    finish()
    return total / (time.monotonic() - start)


def send() -> float:
    connection = connect(b"<")

    def await_arrival() -> None:
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b"!"

    return rate(lambda: connection.send(chunk), await_arrival) / (1 << 20)


def receive() -> float:
    connection = connect(b">")
    return rate(lambda: connection.recv_into(chunk)) / (1 << 20)


def greet() -> float:
    def greet_once() -> float:
        with connect() as connection:
            assert connection.recv(1) == b"!"
        return 1

    return rate(greet_once)


def flood() -> float:
    """Opens connections until one is refused, and fills their buffers in both directions."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (amount + 100, amount + 100))
    connections: list[socket.socket] = []
    try:
        while len(connections) < amount:
            connections.append(connect())
    except ConnectionRefusedError:
        pass
    for index, connection in enumerate(connections):
        connection.setblocking(False)
        connection.send(chunk[: 1 << 20 if index < 64 else 1 << 16])
    time.sleep(1)
    return len(connections)


print({"send": send, "receive": receive, "greet": greet, "flood": flood}[job]())
