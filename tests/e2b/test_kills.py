"""The server is killed at random moments while 20 clients write files."""

import contextlib
import functools
import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import e2b
from clients import PATIENT, answer, envd_headers
from host import IS_THOROUGH, Host, eventually

CLIENTS = 20


def content(client: int, version: int) -> bytes:
    return f"{client} {version}\n".encode() * 1000


def test_no_acknowledged_write_is_lost_and_none_is_torn(host: Host) -> None:
    sandboxes = [e2b.Sandbox.create(**PATIENT) for _ in range(2)]
    acknowledged: list[list[int]] = [[] for _ in range(CLIENTS)]
    is_over = threading.Event()

    def work(client: int) -> None:
        path, headers = f"/files?path=d/{client}", envd_headers(sandboxes[client % 2])
        versions, last_tries = acknowledged[client], 20
        for version in itertools.count():
            # One that was cut off may have arrived all the same.
            possible = (
                [content(client, it) for it in range(versions[-1], version)] if versions else []
            )
            is_last = is_over.is_set()
            try:
                assert not versions or answer("GET", path, headers)[1] in possible
                if is_last and versions:
                    return
                assert answer("POST", path, headers, content(client, version))[0] == 200
                versions.append(version)
            except (ConnectionError, http.client.HTTPException):
                last_tries -= is_last
                assert last_tries, "the server is not back"
                time.sleep(0.5)

    def has_come_to(writes: int) -> bool:
        return sum(map(len, acknowledged)) >= writes or any(client.done() for client in clients)

    with ThreadPoolExecutor(CLIENTS) as pool, contextlib.ExitStack() as on_exit:
        on_exit.callback(is_over.set)
        clients = [pool.submit(work, client) for client in range(CLIENTS)]
        for _ in range(30 if IS_THOROUGH else 2):
            due = sum(map(len, acknowledged)) + random.randrange(CLIENTS, 2 * CLIENTS)
            eventually(functools.partial(has_come_to, due))
            host.restart_server()
    for client in clients:
        client.result()
    assert [sandbox.kill() for sandbox in sandboxes] == [True, True]
