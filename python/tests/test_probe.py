"""Tests with the probe guest, which runs on any KVM."""

import os
from pathlib import Path

import pytest

import calve
from calve import CalveError, CloneOptions, Job, Result, Sandbox
from calve._options import option_flags


def checksum(sandbox: Sandbox) -> bytes:
    result = sandbox.exec(["sum", "1"])
    assert result.exit_code == 0
    return result.stdout


def spy_on(program: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """Returns a file that gets the arguments of each later run of calve."""
    spy = Path("spy").absolute()
    spy.write_text(f'#!/bin/sh\necho "$@" >>arguments; exec {program} "$@"\n')
    spy.chmod(0o755)
    monkeypatch.setenv("CALVE_PROGRAM", str(spy))
    return Path("arguments")


def test_a_command_that_fails_is_a_result(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as sandbox:
        for run in sandbox.exec, lambda command: calve.run(snapshot, Job(command)):
            assert run(["count", "2"]) == Result(exit_code=0, stdout=b"0\n1\n= 2\n", stderr=b"")
            failed = run(["--help"])
            assert (failed.exit_code, failed.stdout) == (1, b"")
            assert b"command" in failed.stderr


def test_a_timeout_is_a_result(snapshot: Path) -> None:
    endless = ["sleep", "400000"]
    with Sandbox.clone(snapshot) as sandbox:
        results = sandbox.exec(endless, timeout=0.2), calve.run(snapshot, Job(endless, timeout=0.2))
    error = "the time limit passed"
    expected = Result(exit_code=124, stdout=b"", stderr=b"", timed_out=True, error=error)
    assert results == (expected, expected)


def test_one_process_makes_every_call_and_its_arguments_hold_no_secret(
    program: Path, snapshot: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    arguments, env = spy_on(program, monkeypatch), {"TOKEN": "secret"}
    with Sandbox.clone(snapshot, env=env, input="secret") as sandbox:
        sandbox.exec(["ping"], env=env)
        sandbox.fork(1, env=env, input="secret").remove()
    calve.run(snapshot, Job(["ping"], input="secret"), env=env)
    with pytest.raises(CalveError, match="absent"):
        Sandbox.create(kernel="absent", env=env)
    assert arguments.read_text() == f"serve-python {os.getpid()}\n"


def test_keep_random_state_is_passed_on_only_if_it_is_true(snapshot: Path) -> None:
    for keeps in False, True:
        assert calve.run(snapshot, Job(["ping"]), keep_random_state=keeps).exit_code == 0
        words = option_flags(CloneOptions, {"keep_random_state": keeps})
        assert words == ["--keep-random-state"] * keeps


def test_a_handle_never_reaches_a_later_sandbox_of_its_name(snapshot: Path) -> None:
    first = Sandbox.clone(snapshot, name="reused")
    found = Sandbox("reused")
    assert found == first
    first.remove()
    with Sandbox.clone(snapshot, name="reused") as second:
        for stale in first, found:
            with pytest.raises(CalveError, match="there is no sandbox"):
                stale.exec(["ping"])
            stale.remove()
            assert stale.info() is None
        assert second.exec(["ping"]).exit_code == 0


def test_forks_and_snapshots_start_equal_and_then_diverge(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as parent:
        parent.exec(["stamp", "1", "7"])
        stamped = checksum(parent)
        parent.snapshot("-odd: name", parent=snapshot)
        with parent.fork(2, name=f"{parent.name}-{{i}}") as forks:
            assert [fork.name for fork in forks] == [f"{parent.name}-0", f"{parent.name}-1"]
            forks[0].exec(["stamp", "1", "8"])
            assert checksum(forks[0]) != checksum(forks[1]) == checksum(parent) == stamped
    assert Path("-odd: name/memory.diff").exists()
    assert calve.run("-odd: name", Job(["sum", "1"])).stdout == stamped


def test_a_fork_that_fails_in_part_leaves_only_what_was_there(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as parent, parent.fork(1, name=f"{parent.name}-1") as [other]:
        with pytest.raises(CalveError, match=other.name):
            parent.fork(3, name=f"{parent.name}-{{i}}")
        assert Sandbox(f"{parent.name}-0").info() is None
        assert checksum(other) == checksum(parent)


def test_a_block_removes_its_sandbox_however_it_ends(snapshot: Path) -> None:
    with pytest.raises(KeyError), Sandbox.clone(snapshot) as failing:
        raise KeyError
    assert failing.info() is None
    with Sandbox.clone(snapshot) as sandbox:
        assert (sandbox.info() or {})["state"] == "running"
        Sandbox(sandbox.name).remove()
    with pytest.raises(CalveError, match="there is no sandbox"):
        sandbox.exec(["ping"])


def test_a_guest_that_ends_under_its_command_is_a_result_and_then_an_error(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as sandbox:
        for result in sandbox.exec(["poweroff"]), calve.run(snapshot, Job(["poweroff"])):
            assert result.exit_code == 123
            assert "powered off" in str(result.error)
        with pytest.raises(CalveError, match="powered off"):
            sandbox.snapshot("snap")


def test_bad_arguments_are_named(snapshot: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(CalveError, match="absent"):
        Sandbox.clone("absent")
    with pytest.raises(CalveError, match="rootfs"):
        Sandbox.create()
    with pytest.raises(ValueError, match="--all"):
        Sandbox("--all")
    with pytest.raises(ValueError, match="A=B"):
        Sandbox.clone(snapshot, env={"A=B": "C"})
    with pytest.raises(ValueError, match="NUL"):
        Sandbox.clone(snapshot, env={"A": "\0B=C"})
    with Sandbox.clone(snapshot) as sandbox:
        with pytest.raises(TypeError, match="list of words"):
            sandbox.exec("ping")
        with pytest.raises(TypeError, match="gdb"):
            sandbox.fork(1, gdb="socket")  # type: ignore[call-arg]
        with pytest.raises(ValueError, match="when_ready"):
            sandbox.snapshot("snap", timeout=1)
        with pytest.raises(CalveError, match="not support"):
            sandbox.snapshot("snap", when_ready=True, timeout=60)
        with pytest.raises(CalveError, match="--timeout"):
            sandbox.exec(["ping"], timeout=0)
    with monkeypatch.context() as patch:
        patch.setenv("CALVE_PROGRAM", os.devnull)
        with pytest.raises(CalveError, match="CALVE_PROGRAM"):
            Sandbox.clone(snapshot)
