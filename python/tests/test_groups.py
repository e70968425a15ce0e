"""Groups of the probe guest."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from support import calve_output, examples

from calve import AsyncGroup, Group, Sandbox, SandboxExistsError, SandboxNotFoundError


@pytest.fixture
def wired() -> Path:
    """A snapshot of the probe guest that has a network interface."""
    golden = Path(__file__).parents[2] / "resources/golden/0.2.0/files.tar.xz"
    subprocess.run(["tar", "-xf", golden, "layers/probe"], check=True)
    with Sandbox.create(kernel="layers/probe", memory_mib=32, network="any") as sandbox:
        sandbox.snapshot("py.snap")
    return Path("py.snap")


def checksum(group: Group, hostname: str) -> bytes:
    return group.member(hostname).exec(["sum", "1"]).stdout


def test_a_group_is_forked_saved_and_cloned_with_each_members_own_memory(wired: Path) -> None:
    with Group("shop") as shop:
        for seed, name in enumerate(["db", "app"]):
            Sandbox.clone(wired, name=name, network="shop").exec(["stamp", "1", f"{seed}"])
        sums = [checksum(shop, name) for name in shop.members()]
        assert len(set(sums)) == 2
        shop.snapshot("shop.snap")
        for copy in *shop.fork(2), Group.clone("shop.snap", name="later"):
            with copy:
                assert [checksum(copy, name) for name in ("db", "app")] == sums
        with pytest.raises(SandboxExistsError):
            shop.fork(1, name="shop")
        with pytest.raises(SandboxNotFoundError):
            shop.member("cache")
    with pytest.raises(SandboxNotFoundError):
        shop.fork(1)


def test_the_calls_are_coroutines_too(wired: Path) -> None:
    async def copy_twice() -> list[str]:
        async with AsyncGroup("shop") as shop:
            await shop.snapshot("shop.snap")
            [fork] = await shop.fork(1, name="fork")
            async with fork, await AsyncGroup.clone("shop.snap", name="clone") as clone:
                return [(await copy.member("db")).name for copy in (fork, clone)]

    Sandbox.clone(wired, name="db", network="shop")
    assert asyncio.run(copy_twice()) == ["fork-db", "clone-db"]
    assert calve_output("ps", "-q") == ""


def test_the_guides_example_works(wired: Path) -> None:
    script = examples("From Python and Rust", guide="groups")
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "trial0 trial0-db\ntrial1 trial1-db\n"
