"""Streams, asyncio, batches, settings and saved states, with the probe guest."""

import asyncio
import pickle
from pathlib import Path

import pytest
from support import eventually

import calve
from calve import AsyncSandbox, Job, Result, Sandbox

ENDLESS = ["sleep", "400000"]


def test_output_is_streamed_and_the_result_follows(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as sandbox:
        with sandbox.stream(["count", "2"]) as stream:
            assert b"".join(output.data for output in stream) == b"0\n1\n= 2\n"
        assert (stream.result, stream.offset) == (Result(exit_code=0, stdout=b"", stderr=b""), 8)
        pieces: list[bytes] = []
        assert sandbox.exec(["--help"], on_stderr=pieces.append).stderr == b"".join(pieces) != b""


def test_tasks_share_a_loop_and_a_cancelled_job_leaves_no_clone(snapshot: Path) -> None:
    async def main() -> None:
        job = asyncio.create_task(calve.run_async(snapshot, Job(ENDLESS), name="job"))
        async with await AsyncSandbox.clone(snapshot) as sandbox, await sandbox.fork(3) as forks:
            counts = (fork.exec(["count", str(n)]) for n, fork in enumerate(forks))
            assert [it.stdout[-2:] for it in await asyncio.gather(*counts)] == [
                b"0\n",
                b"1\n",
                b"2\n",
            ]
            async with await sandbox.stream(["count", "1"]) as stream:
                assert b"".join([output.data async for output in stream]) == b"0\n= 1\n"
        while await AsyncSandbox("job").info() is None:
            await asyncio.sleep(0.05)
        job.cancel()
        await asyncio.wait([job])

    asyncio.run(main())
    eventually("the job's clone is gone", lambda: not Sandbox.list())


def test_both_surfaces_have_the_same_names() -> None:
    for name in "Sandbox", "Process", "Files", "Sandboxes":
        kinds = getattr(calve, name), getattr(calve, f"Async{name}")
        blocking, awaitable = ({it for it in dir(kind) if it[0] != "_"} for kind in kinds)
        assert blocking == awaitable


def test_a_call_can_be_sent_to_another_process() -> None:
    for call in calve.run, calve.run_async, Sandbox.clone, Sandbox("name", "id").exec:
        assert pickle.loads(pickle.dumps(call)).__qualname__ == call.__qualname__


def test_a_batch_keeps_its_order_and_its_bound_and_outlasts_a_failure(snapshot: Path) -> None:
    jobs = [Job(["sleep", "300"]), Job(["nonsense"]), Job(["ping"], timeout=0), Job(["identity"])]
    results = calve.run_batch(snapshot, jobs, concurrency=3, name="job{i}")
    assert [result.exit_code for result in results] == [0, 1, 125, 0]
    assert results[3].stdout.split()[0] == b"job3"
    # Two at once would clash over the name.
    in_turn = calve.run_batch(snapshot, jobs[:1] * 3, concurrency=1, name="only")
    assert [result.exit_code for result in in_turn] == [0] * 3
    assert asyncio.run(calve.run_batch_async(snapshot, [])) == []
    with pytest.raises(calve.CalveError, match="absent"):
        calve.run_batch("absent", jobs)
    with pytest.raises(ValueError, match="apart"):
        calve.run_batch(snapshot, jobs, collect={"/out": "results"})


def test_labels_limits_and_names_change(snapshot: Path) -> None:
    with Sandbox.clone(snapshot, labels={"a": "{i}", "b": "2"}, disk_iops=9, ttl=900) as sandbox:
        assert Sandbox.list(labels={"a": "{i}", "b": None}) == [sandbox]
        sandbox.update(labels={"b": None, "c": "3"}, disk_iops=None, net_rate=5000, ttl=None)
        sandbox.rename("renamed")
        info = pickle.loads(pickle.dumps(sandbox)).info()
        assert (info["name"], info["deadline"]) == ("renamed", None)
        assert info["labels"] == {"a": "{i}", "c": "3"}
        assert (info["limits"]["disk_iops"], info["limits"]["net_rate"]) == (None, 5000)
        assert Sandbox.list(labels={"b": None}) == []
        assert sandbox.stats()["memory_bytes"] > 0
        with pytest.raises(calve.SandboxExistsError):
            Sandbox.clone(snapshot, name="renamed")
        with pytest.raises(TimeoutError):
            sandbox.wait(0.05)
        sandbox.exec(["poweroff"])
        assert sandbox.wait()["state"] == "stopped"
        with pytest.raises(calve.SandboxStoppedError):
            sandbox.fork(1)
    with pytest.raises(calve.SandboxNotFoundError):
        Sandbox.connect("renamed")


def test_a_sandbox_is_suspended_and_rolled_back(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as sandbox:
        before, saved = sandbox.exec(["sum", "1"]), sandbox.checkpoint("before")
        sandbox.exec(["stamp", "1", "7"])
        after = sandbox.exec(["sum", "1"])
        sandbox.suspend()
        assert (sandbox.info() or {})["state"] == "suspended"
        with pytest.raises(calve.SandboxSuspendedError):
            sandbox.stats()
        sandbox.resume()
        assert sandbox.exec(["sum", "1"]) == after != before
        sandbox.rollback("before")
        assert sandbox.exec(["sum", "1"]) == before
        assert sandbox.checkpoints() == [saved]
        sandbox.delete_checkpoint("before")
        with pytest.raises(calve.CheckpointNotFoundError):
            sandbox.rollback("before")


def test_a_sandbox_moves_through_a_store(snapshot: Path, tmp_path: Path) -> None:
    url = f"file://{tmp_path}/store/moved"
    (tmp_path / "store").mkdir()
    with Sandbox.clone(snapshot) as sandbox:
        sandbox.exec(["stamp", "1", "7"])
        before = sandbox.exec(["sum", "1"])
        sandbox.suspend(to=url)
        assert (sandbox.info() or {})["state"] == "suspended"
    with Sandbox.resume_from(url, name="moved", labels={"a": "b"}) as sandbox:
        assert sandbox.exec(["sum", "1"]) == before
        assert [it.name for it in Sandbox.list(labels={"a": "b"})] == ["moved"]
    with pytest.raises(calve.TransferError):
        Sandbox.resume_from(f"{url}-absent")


def test_a_log_is_followed_until_the_sandbox_stops(snapshot: Path) -> None:
    with Sandbox.clone(snapshot) as sandbox, sandbox.follow_logs(console=True) as log:
        sandbox.exec(["out", "0x3f8", "0x7e"])
        assert b"~" in next(log)
        sandbox.exec(["poweroff"])
        rest = b"".join(log)
        assert rest
        assert sandbox.logs(console=True).endswith(rest)
        with pytest.raises(calve.InvalidArgumentError, match="left no disk"):
            sandbox.start()
