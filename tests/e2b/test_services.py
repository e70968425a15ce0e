"""What only the current Python SDK reaches, a guest's own ports, and the wire itself."""

import functools
import json
import socket
import struct
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import e2b
import pytest
from clients import PATIENT, answer, envd_headers, fetch
from host import TIMEOUT, Host, eventually

# It answers with the request's head, and then echoes whatever follows an upgrade.
WEB_SERVER = r"""
import socket
server = socket.create_server(("127.0.0.1", 8000))
while True:
    with server.accept()[0] as client:
        head = client.recv(9999)
        if b"upgrade: websocket" in head:
            client.sendall(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            while data := client.recv(9999):
                client.sendall(data.upper())
        else:
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + head)
"""


@pytest.fixture(scope="module")
def sandbox() -> Iterator[Any]:
    with e2b.Sandbox.create(**PATIENT) as sandbox:
        yield sandbox


def serve_web(sandbox: Any, headers: dict[str, str]) -> None:
    sandbox.commands.run(
        WEB_SERVER, shell=["python3", "-c"], background=True, timeout=0
    ).disconnect()
    eventually(lambda: answer("GET", "/", headers)[0] == 200)


def test_a_guests_port_is_public_and_carries_websockets(host: Host, sandbox: Any) -> None:
    name = sandbox.get_host(8000)
    assert name == f"8000-{sandbox.sandbox_id}.localhost:{host.api_port}"
    status, body = answer("GET", "/", {"Host": name})
    assert (status, b"port is not open" in body) == (502, True)
    serve_web(sandbox, {"Host": name})
    assert answer("GET", "/sandboxes?a=b", {"Host": name})[1].startswith(b"GET /sandboxes?a=b ")
    with socket.create_connection(("127.0.0.1", host.api_port), TIMEOUT) as client:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket"
        client.sendall(f"GET / HTTP/1.1\r\nHost: {name}\r\n{upgrade}\r\n\r\n".encode())
        stream = client.makefile("rb")
        assert b" 101 " in stream.readline()
        assert b"upgrade: websocket\r\n" in list(iter(stream.readline, b"\r\n"))
        client.sendall(b"both ways\n")
        assert stream.readline() == b"BOTH WAYS\n"


def test_a_private_port_needs_its_token_and_can_wake_its_sandbox() -> None:
    network = {"allow_public_traffic": False, "mask_request_host": "inside:${PORT}"}
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    with e2b.Sandbox.create(network=network, lifecycle=lifecycle, **PATIENT) as sandbox:
        public = {"Host": sandbox.get_host(8000)}
        private = public | {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
        serve_web(sandbox, private)
        sandbox.set_paused_retention(3000)
        sandbox.set_timeout(0)
        eventually(lambda: sandbox.get_info().paused_expires_at)
        assert answer("GET", "/", public)[0] == 403
        assert not sandbox.is_running()
        status, head = answer("GET", "/", private)
        assert (status, b"host: inside:8000\r\n" in head, b"token" in head) == (200, True, False)


def test_forks_have_the_processes_and_the_parents_stream_goes_on(sandbox: Any) -> None:
    text = "read a; echo $a $E2B_SANDBOX_ID"
    process = sandbox.commands.run(text, background=True, stdin=True, timeout=0)
    for fork in sandbox.fork(count=2, **PATIENT):
        with fork:
            copy = fork.commands.connect(process.pid, timeout=TIMEOUT)
            fork.commands.stream_input(process.pid, ["fo", b"rk\n"], timeout=TIMEOUT)
            assert copy.wait().stdout == f"fork {sandbox.sandbox_id}\n"
            stolen = envd_headers(sandbox) | {"E2b-Sandbox-Id": fork.sandbox_id}
            assert answer("GET", "/files?path=/etc/passwd", stolen)[0] == 401
    process.send_stdin("parent\n")
    assert process.wait().stdout == f"parent {sandbox.sandbox_id}\n"


def test_links_full_disks_and_what_is_refused(sandbox: Any) -> None:
    text = "ln -s /etc /tmp/link; mkdir /tmp/small; mount -t tmpfs -o size=8k tmpfs /tmp/small"
    sandbox.commands.run(text, user="root", timeout=TIMEOUT)
    link = sandbox.files.get_info("/tmp/link")
    assert (link.type, link.symlink_target, link.owner) == (e2b.FileType.SYMLINK, "/etc", "root")
    assert "passwd" in [entry.name for entry in sandbox.files.list("/tmp/link")]
    sandbox.files.write("/tmp/small/old", "kept")
    for name in "old", "new":
        with pytest.raises(e2b.NotEnoughSpaceException):
            sandbox.files.write(f"/tmp/small/{name}", b"x" * (1 << 20))
    assert [it.name for it in sandbox.files.list("/tmp/small")] == ["new", "old"]
    assert sandbox.files.read("/tmp/small/old") == "kept"
    assert not sandbox.files.exists("/etc/passwd/below")
    sandbox.files.remove("/missing")
    for call in sandbox.files.list, sandbox.files.make_dir:
        with pytest.raises(e2b.InvalidArgumentException):
            call("/etc/passwd")
    refusal = functools.partial(pytest.raises, e2b.SandboxException, match="does not support")
    with refusal():
        sandbox.files.write("a", "b", metadata={"c": "d"})
    with refusal():
        sandbox.pause(mode="filesystem")
    with refusal():
        e2b.Sandbox.create(volume_mounts={"/a": "b"})
    with refusal():
        e2b.Sandbox.create(network={"egress_proxy": {"address": "a.test:1"}})


def start(sandbox: Any, script: str, tag: str | None = None, **headers: str) -> Any:
    message = json.dumps({"process": {"cmd": "sh", "args": ["-c", script]}, "tag": tag}).encode()
    frame = struct.pack(">BI", 0, len(message)) + message
    return fetch("POST", "/process.Process/Start", envd_headers(sandbox) | headers, iter([frame]))


def frames(response: Any) -> Iterator[tuple[int, Any]]:
    while header := response.read(5):
        flags, length = struct.unpack(">BI", header)
        yield flags, json.loads(response.read(length))


def test_a_quiet_stream_has_keepalives_and_its_deadline_is_no_exit(sandbox: Any) -> None:
    with start(sandbox, "read a", **{"Keepalive-Ping-Interval": "1"}) as response:
        events = frames(response)
        pid = next(events)[1]["event"]["start"]["pid"]
        assert next(events) == (0, {"event": {"keepalive": {}}})
        sandbox.commands.send_stdin(pid, "\n")
        *_, (_, end), last = events
        assert (end["event"]["end"]["exited"], last) == (True, (2, {}))
    with start(sandbox, "sleep 1d", **{"Connect-Timeout-Ms": "200"}) as response:
        _, (flags, end) = frames(response)
        assert (flags, end["error"]["code"]) == (2, "deadline_exceeded")


def test_a_process_is_found_by_its_tag_and_can_catch_sigterm(sandbox: Any) -> None:
    script = "trap 'exit 9' TERM; touch trapping; sleep 1d & wait"
    with start(sandbox, script, tag="mine") as response:
        eventually(lambda: sandbox.files.exists("trapping"))
        headers = envd_headers(sandbox) | {"Content-Type": "application/json"}
        for tag, status in ("other", 404), ("mine", 200):
            message = json.dumps({"process": {"tag": tag}, "signal": "SIGNAL_SIGTERM"})
            assert answer("POST", "/process.Process/SendSignal", headers, message)[0] == status
        *_, (_, end), _ = frames(response)
        assert end["event"]["end"]["exitCode"] == 9


def test_metrics_are_those_between_two_times(sandbox: Any) -> None:
    time, second = sandbox.get_metrics()[-1].timestamp, timedelta(seconds=1)
    assert [it.timestamp for it in sandbox.get_metrics(start=time, end=time)] == [time]
    assert sandbox.get_metrics(end=time - second) == []
    assert sandbox.get_metrics(start=time + 2 * TIMEOUT * second) == []


def test_large_files_and_unread_output_take_little_of_the_servers_memory(
    host: Host, sandbox: Any
) -> None:
    before, part, parts = host.server_peak_mib(), bytes(range(256)) * 4096, 24
    path, headers = "/files?path=large", envd_headers(sandbox)
    assert answer("POST", path, headers, (part for _ in range(parts)))[0] == 200
    with fetch("GET", path, headers) as download, start(sandbox, "cat large large") as unread:
        assert unread.status == 200
        assert [download.read(len(part)) == part for _ in range(parts)] == [True] * parts
        assert download.read() == b""
        assert host.server_peak_mib() - before < parts / 3
