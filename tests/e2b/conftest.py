"""Starts one server for all the tests, and points E2B's SDKs at it and at nothing else."""

import os
from collections.abc import Iterator

import pytest
from host import Host, started

# Whatever fails, no SDK falls back to E2B's cloud or goes through a proxy.
for name in list(os.environ):
    is_inherited = name.startswith("E2B_") and "CALVE_TEST_SERVED" not in os.environ
    if is_inherited or name.lower().endswith("_proxy"):
        del os.environ[name]
for name in "E2B_API_URL", "E2B_SANDBOX_URL":
    os.environ.setdefault(name, "http://127.0.0.1:1")
os.environ["E2B_DOMAIN"] = "localhost"


@pytest.fixture(scope="session")
def host() -> Iterator[Host]:
    with started() as host:
        os.environ.update(host.start_server(), CALVE_TEST_SERVED="1")
        yield host


@pytest.fixture(scope="session", autouse=True)
def server(request: pytest.FixtureRequest) -> None:
    """A run with the older SDK uses the server of the run that started it."""
    if "CALVE_TEST_SERVED" not in os.environ:
        request.getfixturevalue("host")
