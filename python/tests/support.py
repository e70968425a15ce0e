"""What the tests share."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import pytest


def need(is_available: bool, what: str) -> None:
    """A test that cannot run says so, and in CI it fails."""
    if not is_available:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"this test needs {what}")


def eventually(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def calve_output(*arguments: str, **variables: str) -> str:
    """Runs calve without the package."""
    command = [os.environ["CALVE_PROGRAM"], *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


def examples(heading: str, language: str = "python", guide: str = "python") -> str:
    """The code in one section of a page in `docs/guides/`."""
    page = (Path(__file__).parents[2] / f"docs/guides/{guide}.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    blocks = re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert blocks, f"{heading} has no example"
    return "\n".join(blocks)
