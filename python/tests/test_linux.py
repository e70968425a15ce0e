"""Tests that need a Linux guest: booting, files, streams and the ready call."""

import asyncio
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import eventually, examples, need

import calve
from calve import CalveError, Job, Result, Sandbox

pytestmark = pytest.mark.linux


@pytest.fixture(autouse=True)
def root(home: Path) -> None:
    """Busybox as `./root`, and the small kernel where calve looks for it."""
    kernel = os.environ.get("CALVE_TEST_SMALL_KERNEL", "")
    need(bool(kernel), "CALVE_TEST_SMALL_KERNEL, as tools/kernel/build prints it")
    need(not Path("/sys/module/kvm_pvm").exists(), "a standard KVM")
    (home / "kernels/small").mkdir(parents=True)
    shutil.copy(kernel, home / "kernels/small/bzImage")
    subprocess.run(["sh", "-ec", examples("Sandboxes", "sh")], check=True)


AGENT_SECTIONS = "Start it", "Run its commands", "Undo a step", "Let it rest", "Serve many agents"


@pytest.mark.parametrize(
    "sections",
    [
        [("Sandboxes", "python"), ("Jobs", "python"), ("Run a batch from Python", "batches")],
        [("Connect from a program", "ports")],
        [(heading, "agents") for heading in AGENT_SECTIONS],
    ],
    ids=["python", "ports", "agents"],
)
def test_the_manuals_examples_work(
    sections: list[tuple[str, str]], capsys: pytest.CaptureFixture[str]
) -> None:
    code = "".join(examples(heading, guide=guide) for heading, guide in sections)
    exec(code, {})
    promised = [line.split("  # ")[1] for line in code.splitlines() if "print(" in line]
    assert capsys.readouterr().out.splitlines() == promised


def test_bytes_and_text_arrive_as_they_are(monkeypatch: pytest.MonkeyPatch) -> None:
    data, text = bytes(range(256)), "-a 'b' $c=é\n"
    monkeypatch.setenv("SECRET", "{i}")
    main = ["sh", "-c", "echo main; sleep 86400"]
    with Sandbox.create(main, rootfs=Path("root"), memory_mib=128) as sandbox:
        assert sandbox.exec(["cat"], stdin=data).stdout == data
        show = ["sh", "-c", 'printf %s "$0$A$SECRET$PWD"; exit 125', text]
        result = sandbox.exec(show, env={"A": text, "SECRET": None}, workdir="/bin")
        assert (result.exit_code, result.stdout.decode()) == (125, f"{text}{text}{{i}}/bin")

        for code in 124, 125:
            mimic = sandbox.exec(["sh", "-c", f"echo 'calve: x' >&2; exit {code}"], timeout=600)
            assert mimic == Result(exit_code=code, stdout=b"", stderr=b"calve: x\n")

        sandbox.write_bytes(f"/{text}", data)
        sandbox.copy_out(f"/{text}", "-a:b")
        sandbox.copy_in("-a:b", "/again")
        assert sandbox.read_bytes("/again") == data
        sandbox.exec(["ln", "-s", os.path.abspath("-a:b"), "/link"])
        with pytest.raises(CalveError, match="not a regular file"):
            sandbox.read_bytes("/link")
        with pytest.raises(CalveError, match="/bin"):
            sandbox.write_bytes("/bin", data)

        with pytest.raises(TimeoutError, match="did not get ready"):
            sandbox.snapshot("snap", when_ready=True, timeout=0.1)
        assert sandbox.logs() == b"main\n"
        sandbox.snapshot("snap")
    assert calve.run("snap", Job(["cat", "/again"])).stdout == data
    missing = calve.run("snap", Job(["absent"]))
    assert (missing.exit_code, missing.stderr, "absent" in str(missing.error)) == (127, b"", True)

    show, env = ["sh", "-c", 'printf %s "$A"'], {"A": "f'{i}' {{i}}"}
    assert calve.run("snap", Job(show), env=env).stdout.decode() == env["A"]
    with Sandbox.clone("snap", env=env) as clone, clone.fork(2, env=env) as forks:
        assert clone.exec(show).stdout.decode() == env["A"]
        assert forks[1].exec(show).stdout == b"f'1' {i}"


def test_a_written_file_is_the_users_in_the_working_directory() -> None:
    with Sandbox.create(rootfs="root", memory_mib=128, user="7:8", workdir="/work") as sandbox:
        sandbox.write_bytes("src/main.sh", b"old")
        script = "chmod 700 src/main.sh; ln -s src/main.sh link"
        assert sandbox.exec(["sh", "-ec", script]).exit_code == 0
        sandbox.write_bytes("link", b"new")
        assert sandbox.read_bytes("src/main.sh") == b"new"
        listed = sandbox.exec(["stat", "-c", "%a %u:%g", "/work/src", "/work/src/main.sh"])
        assert listed.stdout == b"755 7:8\n700 7:8\n"
        with pytest.raises(CalveError, match="not the name of a file"):
            sandbox.write_bytes("src/", b"")

        sandbox.exec(["sync"])
        sandbox.spawn(["sh", "-c", "sleep 1; poweroff -f"], user="0")
        assert sandbox.wait()["state"] == "stopped"
        sandbox.start(["cat", "/work/src/main.sh"])
        assert b"".join(sandbox.follow_logs()) == b"new"


def test_network_rules_pass_to_a_fork_and_change() -> None:
    def rules(sandbox: Sandbox) -> list[list[str]]:
        info = sandbox.info()
        assert info
        return [info["allow"], info["deny"]]

    with Sandbox.create(
        rootfs="root", memory_mib=128, net="user", allow=["a.test"], deny=["*"]
    ) as sandbox:
        sandbox.update(allow=["b.test:22"], remove_rules=["a.test"])
        with sandbox.fork(1) as (fork,):
            assert rules(fork) == [["b.test:22"], ["*"]]
            # Its gateway refuses this, so nothing leaves the sandbox.
            gateway = "$(ip route | grep default | cut -d' ' -f3)"
            assert fork.exec(["sh", "-c", f"nc {gateway} 9"]).exit_code != 0
            eventually("it is logged", lambda: b"only DNS" in fork.logs(denied=True))
        with pytest.raises(calve.CalveError, match="not a network rule"):
            sandbox.update(deny=["a b"])
        sandbox.update(reset_rules=True, deny=["public"])
        assert rules(sandbox) == [[], ["public"]]
    with pytest.raises(ValueError, match="closes nothing"):
        Sandbox.create(rootfs="root", net="user", allow=[])


def test_files_processes_and_cancellation() -> None:
    with Sandbox.create(rootfs="root", memory_mib=128) as sandbox:
        check_files(sandbox)
        check_processes(sandbox)
        check_connections(sandbox)
        asyncio.run(check_cancellation(sandbox))
        flood = sandbox.exec(["head", "-c", "17000000", "/dev/zero"], stdin=bytes(1 << 20))
        assert (flood.exit_code, flood.truncated, len(flood.stdout)) == (0, True, 16 << 20)


def check_files(sandbox: Sandbox) -> None:
    files, odd = sandbox.files, os.fsdecode(b"-a \xff")
    files.mkdir("/d/e", parents=True)
    with files.watch("/d") as changes:
        files.mkdir(f"/d/{odd}")
        assert next(changes) == calve.Change("created", odd, True)
    files.write("/d/f", [b"ab", b"", b"cd"], mode=0o600)
    files.write("/d/f", b"ef", append=True)

    def broken() -> Iterator[bytes]:
        yield b"half"
        raise KeyError

    with pytest.raises(KeyError):
        files.write("/d/f", broken())
    files.rename("/d/f", "/d/e/g")
    files.symlink("e/g", "/d/link")
    assert b"".join(files.read("/d/link", offset=1, length=4)) == b"bcde"
    assert (files.stat("/d/e/g").mode, files.stat("/d/link").link_target) == (0o600, "e/g")
    paths = [entry.path for entry in files.list("/d", depth=2)]
    assert paths == [f"/d/{odd}", "/d/e", "/d/e/g", "/d/link"]
    with pytest.raises(calve.GuestPermissionError):
        files.as_user("7").read("/d/e/g")
    with pytest.raises(FileExistsError):
        files.mkdir("/d")
    files.remove("/d", recursive=True)
    assert (files.exists("/d"), files.exists("/bin")) == (False, True)


def check_processes(sandbox: Sandbox) -> None:
    cat = sandbox.spawn(["cat"], tag="cat")
    assert sandbox.processes(tag="cat") == [sandbox.process(cat.id)] == [cat]
    cat.write(b"abc")
    with pytest.raises(TimeoutError):
        cat.wait(0.2)
    cat.close_stdin()
    assert cat.wait() == Result(exit_code=0, stdout=b"abc", stderr=b"")
    assert list(cat.output(1)) == [calve.Output("stdout", b"bc")]

    shell = sandbox.spawn(["sh", "-c", "read a; stty size"], terminal=(24, 80))
    shell.resize(30, 100)
    shell.write(b"\n")
    assert shell.wait().stdout.split() == [b"30", b"100"]
    for end, status in (calve.Process.terminate, 143), (calve.Process.kill, 137):
        sleeper = sandbox.spawn(["sleep", "86400"])
        end(sleeper)
        assert sleeper.wait().exit_code == sleeper.info()["exit_code"] == status
    with pytest.raises(FileNotFoundError):
        sandbox.spawn(["absent"])


def check_connections(sandbox: Sandbox) -> None:
    with pytest.raises(ConnectionRefusedError, match="port 7"):
        sandbox.open_connection(7)
    sandbox.spawn(["nc", "-ll", "-p", "7", "-e", "wc", "-c"])
    eventually("it listens", lambda: b":7 " in sandbox.exec(["netstat", "-ltn"]).stdout)
    port = sandbox.publish(7)
    published = socket.create_connection((port.address, port.port))
    for stream in sandbox.open_connection(7, timeout=600), published:
        with stream, stream.makefile() as answer:
            assert not stream.get_inheritable()
            stream.sendall(bytes(1 << 20))
            stream.shutdown(socket.SHUT_WR)
            assert int(answer.read()) == 1 << 20


async def check_cancellation(sandbox: Sandbox) -> None:
    box, started = await calve.AsyncSandbox.connect(sandbox.name), asyncio.Event()
    command = ["sh", "-c", "sleep 86400 & echo $! >/pid; echo started; wait"]
    task = asyncio.create_task(box.exec(command, on_stdout=lambda _: started.set()))
    await started.wait()
    directory = f"/proc/{int(await box.read_bytes('/pid'))}"
    assert await box.files.exists(directory)
    task.cancel()
    await asyncio.wait([task])
    eventually("the command's child has ended", lambda: not sandbox.files.exists(directory))
