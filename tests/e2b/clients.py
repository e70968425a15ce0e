"""Ways to reach the server: the asynchronous SDK with blocking calls, and plain HTTP."""

import asyncio
import contextlib
import functools
import http.client
import inspect
import os
import re
import threading
from collections.abc import Awaitable, Iterator
from typing import Any

from host import TIMEOUT

# For `create`: no test may depend on how fast the guest is.
PATIENT = {"timeout": 3000, "request_timeout": TIMEOUT}


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Blocking:
    """An object of the asynchronous SDK, on which one test can make the synchronous one's calls."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return wrapped(getattr(self.inner, name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        async def call() -> Any:
            result = self.inner(*args, **options)
            return await result if isinstance(result, Awaitable) else result

        return wrapped(asyncio.run_coroutine_threadsafe(call(), event_loop()).result())


def wrapped(value: Any) -> Any:
    is_asynchronous = re.search("(sandbox|interpreter)_async", type(value).__module__)
    return Blocking(value) if is_asynchronous or inspect.isroutine(value) else value


@contextlib.contextmanager
def fetch(
    method: str, target: str, headers: dict[str, str] | None = None, body: Any = None
) -> Iterator[http.client.HTTPResponse]:
    """Sends a request to the server, whatever its `Host` says."""
    url = os.environ["E2B_API_URL"]
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=TIMEOUT)
    with contextlib.closing(connection):
        connection.request(method, target.removeprefix(url), body, headers or {})
        yield connection.getresponse()


def answer(
    method: str, target: str, headers: dict[str, str] | None = None, body: Any = None
) -> tuple[int, bytes]:
    with fetch(method, target, headers, body) as response:
        return response.status, response.read()


def envd_headers(sandbox: Any) -> dict[str, str]:
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
