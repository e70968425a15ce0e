"""The guest's side of transport.rs."""

import os
import resource
import socket
import sys
import threading

job, server = sys.argv[1], (sys.argv[2], int(sys.argv[3]))
family = socket.AF_INET6 if ":" in server[0] else socket.AF_INET


def connect(kind: int = socket.SOCK_STREAM, port: int = server[1]) -> socket.socket:
    connection = socket.socket(family, kind)
    connection.connect((server[0], port))
    return connection


def echoes() -> str:
    data = os.urandom(1 << 16) * 64
    with connect() as stream:

        def send() -> None:
            stream.sendall(data)
            stream.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        assert stream.makefile("rb").read() == data

    with connect(socket.SOCK_DGRAM) as datagrams:
        for length in [0, 1, 1472, 1473, 60_000]:
            datagrams.send(data[:length])
            assert datagrams.recv(1 << 16) == data[:length]

    for kind in [socket.SOCK_STREAM, socket.SOCK_DGRAM]:
        try:
            with connect(kind, port=9) as closed:
                closed.send(b"x")
                return f"a closed port gave {closed.recv(1)!r}"
        except ConnectionRefusedError:
            pass
    return "intact"


def flood() -> str:
    """Returns how many connections could be open, and in use, at once."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
    connections = []
    try:
        while True:
            connections.append(connect())
    except ConnectionRefusedError:
        pass
    for connection in connections:
        assert connection.recv(1) == b"!"
    return str(len(connections))


print({"echoes": echoes, "flood": flood}[job]())
