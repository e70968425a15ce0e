"""What every version of the Python SDK can do, synchronously and asynchronously."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import e2b
import pytest
from clients import PATIENT, Blocking, answer
from host import IS_THOROUGH, TIMEOUT, eventually

# It needs two rounds of decoding in a filter.
AWKWARD = "a b&c=100%+é"


@pytest.fixture(scope="module", params=["sync", "async"])
def sdk(request: pytest.FixtureRequest) -> Any:
    return e2b.Sandbox if request.param == "sync" else Blocking(e2b.AsyncSandbox)


@pytest.fixture(scope="module")
def sandbox(sdk: Any) -> Iterator[Any]:
    sandbox = sdk.create(
        envs={"A": "sandbox", "B": "sandbox"}, metadata={AWKWARD: AWKWARD}, **PATIENT
    )
    yield sandbox
    assert sandbox.kill()


def run(sandbox: Any, command: str, **options: Any) -> Any:
    return sandbox.commands.run(command, **({"timeout": TIMEOUT} | options))


def test_commands_run_as_an_added_user_in_an_image_without_bash(sandbox: Any) -> None:
    text = r"echo $A $B $USER $HOME $PWD $E2B_SANDBOX $E2B_SANDBOX_ID; read input || echo none"
    # The second write ends a character that the first begins.
    result = run(
        sandbox, text + r"; printf '\303' >&2; sleep .1; printf '\251' >&2", envs={"B": "own"}
    )
    expected = f"sandbox own user /home/user /home/user true {sandbox.sandbox_id}\nnone\n"
    assert (result.stdout, result.stderr, result.exit_code) == (expected, "é", 0)
    with pytest.raises(e2b.CommandExitException) as failure:
        run(sandbox, "echo $USER $PWD; exit 3", user="root", cwd="/tmp")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "root /tmp\n")
    with pytest.raises(e2b.InvalidArgumentException):
        run(sandbox, "true", cwd="/missing")
    with pytest.raises(e2b.AuthenticationException):
        run(sandbox, "true", user="missing")


def test_a_process_outlives_its_stream_and_ends_at_its_deadline(sandbox: Any) -> None:
    # It writes more than any buffer holds while nobody is attached.
    text = "read a; head -c 1500000 /dev/zero; : >flooded; read b; echo $a $b; read c || exit 0"
    first = run(sandbox, text, background=True, stdin=True, envs={"C": "d"})
    first.disconnect()
    [listed] = sandbox.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (first.pid, text, {"C": "d"})
    sandbox.commands.send_stdin(first.pid, "one\n")
    eventually(lambda: sandbox.files.exists("flooded"))
    second = sandbox.commands.connect(first.pid, timeout=TIMEOUT)
    sandbox.commands.send_stdin(first.pid, "two\n")
    sandbox.commands.close_stdin(first.pid)
    assert second.wait().stdout.lstrip("\0") == "one two\n"

    with pytest.raises(e2b.TimeoutException):
        run(sandbox, "trap '' TERM; sleep 1d", timeout=1)
    eventually(lambda: not sandbox.commands.list())
    killed = run(sandbox, "sleep 1d", background=True)
    assert killed.kill()
    with pytest.raises(e2b.CommandExitException) as failure:
        killed.wait()
    assert failure.value.exit_code == -1
    assert not sandbox.commands.kill(killed.pid)


def test_a_terminal_takes_input_and_a_new_size(sandbox: Any) -> None:
    output = bytearray()
    size = e2b.PtySize(rows=20, cols=70)
    if isinstance(sandbox, Blocking):
        terminal, waiting = sandbox.pty.create(size, output.extend, timeout=TIMEOUT), {}
    else:
        terminal, waiting = sandbox.pty.create(size, timeout=TIMEOUT), {"on_pty": output.extend}
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=90))
    sandbox.pty.send_stdin(terminal.pid, b"echo $(stty size) $TERM; exit\n")
    assert terminal.wait(**waiting).exit_code == 0
    assert b"30 90 xterm-256color" in output


def test_files_are_written_described_moved_and_removed(sandbox: Any) -> None:
    files, content = sandbox.files, bytes(range(256)) * 300
    entries = [{"path": "d/e/%41 é", "data": content}, {"path": "/home/user/d/.f", "data": "text"}]
    written = [entry.path for entry in files.write_files(entries)]
    assert written == ["/home/user/d/e/%41 é", "/home/user/d/.f"]
    assert files.read("~/d/e/%41 é", format="bytes") == content
    files.write("d/.f", io.BytesIO(b"packed"), gzip=True)
    assert files.read("d/.f") == "packed"
    assert (files.make_dir("d/g/h", user="user"), files.make_dir("d/g")) == (True, False)
    moved = files.rename("d/e/%41 é", "d/i/j")
    assert (moved.path, moved.size, moved.owner) == ("/home/user/d/i/j", len(content), "user")
    assert (moved.type, moved.mode, moved.permissions) == (e2b.FileType.FILE, 0o644, "-rw-r--r--")
    listed = [(entry.name, entry.type.value) for entry in files.list("d", depth=2)]
    directories = [(name, "dir") for name in "eghi"]
    assert listed == [(".f", "file"), *directories, ("j", "file")]
    with pytest.raises(e2b.InvalidArgumentException):
        files.read("d")
    files.remove("d")
    assert not files.exists("d")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("d")


def test_a_signed_url_needs_no_header_and_does_only_what_was_signed(sandbox: Any) -> None:
    assert (
        answer("POST", sandbox.upload_url("s t", use_signature_expiration=3000), body=b"x")[0]
        == 200
    )
    url = sandbox.download_url("s t")
    assert answer("GET", url) == (200, b"x")
    expired = sandbox.download_url("s t", use_signature_expiration=-60)
    for method, wrong in ("POST", url), ("GET", url.replace("s%20t", "u")), ("GET", expired):
        assert answer(method, wrong)[0] == 401


def test_a_watch_sees_changes(sandbox: Any) -> None:
    sandbox.files.make_dir("watched/below")
    events: list[Any] = []
    handler = [events.append] if isinstance(sandbox, Blocking) else []
    options = {"timeout": TIMEOUT} if handler else {}
    watch = sandbox.files.watch_dir("watched", *handler, recursive=True, **options)
    sandbox.files.write("watched/below/a", "b")
    sandbox.files.remove("watched/below/a")

    def has_seen_the_removal() -> bool:
        events.extend([] if handler else watch.get_new_events())
        return bool(events) and events[-1].type.value == "remove"

    eventually(has_seen_the_removal)
    watch.stop()
    assert {event.name for event in events} == {"below/a"}
    assert [event.type.value for event in events] == ["create", "write", "remove"]


@pytest.mark.skipif(not IS_THOROUGH, reason="test_builds.py has a build, and each takes long")
def test_a_template_is_built_with_an_upload(sdk: Any, tmp_path: Path) -> None:
    # Each run's files are new to the server.
    (tmp_path / "note").write_text(str(tmp_path))
    templates = e2b.Template if sdk is e2b.Sandbox else Blocking(e2b.AsyncTemplate)
    recipe = e2b.Template(file_context_path=tmp_path).from_image("tiny").copy("note", "/srv/")
    templates.build(recipe, "noted", cpu_count=1, memory_mb=128)
    built = sdk.create("noted", **PATIENT)
    assert built.files.read("/srv/note") == str(tmp_path)
    assert built.kill()
    assert sdk.delete_snapshot("noted")


def test_it_is_listed_paused_resumed_saved_and_killed(sdk: Any, sandbox: Any) -> None:
    [listed] = sdk.list(e2b.SandboxQuery(metadata={AWKWARD: AWKWARD})).next_items()
    assert (listed.sandbox_id, listed.name, listed.memory_mb) == (sandbox.sandbox_id, "base", 128)
    sandbox.set_timeout(4000)
    assert sandbox.get_info().end_at > listed.end_at
    metrics = sandbox.get_metrics()[-1]
    assert 0 < metrics.mem_used < metrics.mem_total < 128 << 20
    assert 0 < metrics.disk_used < metrics.disk_total
    sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["a.test"]})
    assert sandbox.get_info().network["allow_out"] == ["a.test"]

    process = run(sandbox, "sleep 1d", background=True)
    process.disconnect()
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert sandbox.get_info().state.value == "paused"
    sandbox.connect(timeout=3000)
    snapshot = sandbox.create_snapshot()
    assert [it.snapshot_id for it in sandbox.list_snapshots().next_items()] == [
        snapshot.snapshot_id
    ]
    clone = sdk.create(snapshot.snapshot_id, **PATIENT)
    assert sdk.delete_snapshot(snapshot.snapshot_id)
    assert not sdk.delete_snapshot(snapshot.snapshot_id)
    assert sdk.connect(clone.sandbox_id).commands.kill(process.pid)
    assert sandbox.commands.kill(process.pid)

    assert (clone.kill(), clone.kill(), clone.is_running()) == (True, False, False)
    with pytest.raises(e2b.TimeoutException, match="was not found"):
        clone.files.exists("/")
    with pytest.raises(e2b.SandboxNotFoundException):
        clone.get_info()
    with pytest.raises(e2b.AuthenticationException):
        sdk.create(api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxException, match="no template"):
        sdk.create("missing")
