"""Runs scripts where Linux guests can boot, which may be in the lab, for tests that run outside it.

remote.py listen ADDRESS PORT    runs the script of each client that knows CALVE_TEST_SECRET
remote.py run PORT SCRIPT        is such a client, and passes its standard streams on
"""

import hmac
import json
import os
import socket
import subprocess
import sys
import threading


def listen(address: str, port: int) -> None:
    secret = os.environ.pop("CALVE_TEST_SECRET").encode()
    with socket.create_server((address, port)) as server:
        print("listening", flush=True)
        while True:
            with server.accept()[0] as client, client.makefile("rb", buffering=0) as lines:
                given, _, script = lines.readline().partition(b" ")
                if not hmac.compare_digest(given, secret):
                    continue
                if not script.strip():
                    return
                fd = client.fileno()
                subprocess.Popen(["bash", "-eu", "-c", json.loads(script)], stdin=fd, stdout=fd)


def connect(port: int, script: str | None) -> socket.socket:
    """Without a script, it ends the listener."""
    connection = socket.create_connection(("127.0.0.1", port))
    request = "" if script is None else json.dumps(script)
    connection.sendall(f"{os.environ['CALVE_TEST_SECRET']} {request}\n".encode())
    return connection


def run(port: int, script: str) -> None:
    connection = connect(port, script)

    def pass_input_on() -> None:
        while data := os.read(0, 1 << 16):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=pass_input_on, daemon=True).start()
    while data := connection.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    if sys.argv[1] == "listen":
        listen(sys.argv[2], int(sys.argv[3]))
    else:
        run(int(sys.argv[2]), sys.argv[3])
