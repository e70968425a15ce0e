"""The guest's side of the network rows. It prints the figure that its first argument names."""

import resource
import socket
import struct
import sys
import time

job, server, amount = sys.argv[1], (sys.argv[2], int(sys.argv[3])), int(sys.argv[4])
chunk = memoryview(bytearray(1 << 20))


def connect(request: bytes = b"") -> socket.socket:
    connection = socket.socket()
    connection.connect(server)
    if request:
        connection.sendall(struct.pack("<cQ", request, amount))
    return connection


def send() -> float:
    start = time.monotonic()
    connection = connect(b"<")
    for _ in range(amount // len(chunk)):
        connection.sendall(chunk)
    assert connection.recv(1) == b"!"
    return time.monotonic() - start


def receive() -> float:
    start, total = time.monotonic(), 0
    connection = connect(b">")
    while count := connection.recv_into(chunk):
        total += count
    assert total == amount
    return time.monotonic() - start


def greet() -> float:
    start = time.monotonic()
    for _ in range(amount):
        with connect() as connection:
            assert connection.recv(1) == b"!"
    return time.monotonic() - start


def flood() -> float:
    """Opens connections until one is refused, and fills their buffers in both directions."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (amount + 100, amount + 100))
    connections = []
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
