"""Runs the tests of the older Python SDK and of the JavaScript ones, against the same server."""

import os
import subprocess
import sys
from pathlib import Path

from host import HERE


def test_python_2_31_0() -> None:
    variables = os.environ | {"PYTHONPATH": f"{os.environ['CALVE_TEST_SDKS']}/old"}
    version = "import e2b, importlib.metadata as it; assert it.version('e2b') == '2.31.0'"
    subprocess.run([sys.executable, "-c", version], env=variables, check=True)
    tests = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", "test_sdk.py"]
    subprocess.run([sys.executable, *tests], cwd=HERE, env=variables, check=True)


def test_javascript(tmp_path: Path) -> None:
    variables = os.environ | {"NODE_PATH": f"{os.environ['CALVE_TEST_SDKS']}/node_modules"}
    subprocess.run(["node", HERE / "sdk.test.cjs"], cwd=tmp_path, env=variables, check=True)
