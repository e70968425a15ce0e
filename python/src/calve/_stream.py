"""Items that arrive while a call is under way."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

from calve._call import Call
from calve._steps import Steps, run_blocking, run_in_loop

T = TypeVar("T")


class Stream(Generic[T]):
    """An iterator for both `for` and `async for`. The guest waits while it is not read.

    Leaving a `with` or `async with` block closes it, and so does an interrupted read.
    """

    def __init__(self, call: Call, convert: Callable[[Any, bytes], T]) -> None:
        self._call, self._convert, self._is_open = call, convert, True

    def close(self) -> None:
        self._is_open = False
        self._call.close()

    def _next(self) -> Steps[T | None]:
        event = None
        try:
            if self._is_open:
                event = yield from self._call.receive()
        finally:
            if event is None:
                self.close()
        return None if event is None else self._convert(*event)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if (item := run_blocking(self._next())) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if (item := await run_in_loop(self._next())) is None:
            raise StopAsyncIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


def open_call(words: Sequence[str], *frames: bytes) -> Steps[tuple[Call, Any]]:
    """Starts a call, and returns it with its first event, which is None if it has ended."""
    call = Call()
    try:
        yield from call.start(words, *frames)
        first = yield from call.receive()
    except BaseException:
        call.close()
        raise
    return call, first and first[0]
