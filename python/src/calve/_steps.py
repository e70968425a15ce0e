"""Lets one piece of code be both a blocking call and a coroutine.

Every operation is a generator, which yields the sockets that it waits for. `blocking` waits for
them with poll, and `awaitable` in the event loop. Either closes the generator if it is interrupted.
"""

import asyncio
import functools
import inspect
import select
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

Wait = Mapping[int, int]
"""`POLLIN` or `POLLOUT` for each fd. The generator is resumed with those that are ready."""
Steps = Generator[Wait, set[int], T]


def run_blocking(steps: Steps[T]) -> T:
    with closing(steps):
        try:
            wait = next(steps)
            while True:
                poll = select.poll()
                for fd, event in wait.items():
                    poll.register(fd, event)
                wait = steps.send({fd for fd, _ in poll.poll()})
        except StopIteration as stop:
            value: T = stop.value
            return value


async def run_in_loop(steps: Steps[T]) -> T:
    with closing(steps):
        try:
            wait = next(steps)
            while True:
                wait = steps.send(await _ready(wait))
        except StopIteration as stop:
            value: T = stop.value
            return value


async def _ready(wait: Wait) -> set[int]:
    loop, ready, woken = asyncio.get_running_loop(), set[int](), asyncio.Event()

    def wake(fd: int) -> None:
        ready.add(fd)
        woken.set()

    try:
        for fd, event in wait.items():
            (loop.add_reader if event == select.POLLIN else loop.add_writer)(fd, wake, fd)
        await woken.wait()
        return ready
    finally:
        for fd, event in wait.items():
            (loop.remove_reader if event == select.POLLIN else loop.remove_writer)(fd)


def gather(operations: Iterable[Steps[T]], width: int) -> Steps[list[T]]:
    """Runs at most `width` operations at a time, and returns their values in order."""
    running: dict[int, tuple[Steps[T], Wait]] = {}
    values: dict[int, T] = {}

    def advance(index: int, steps: Steps[T], ready: set[int] | None) -> None:
        try:
            running[index] = steps, next(steps) if ready is None else steps.send(ready)
        except StopIteration as stop:
            running.pop(index, None)
            values[index] = stop.value

    def wait_until_fewer_than(count: int) -> Steps[None]:
        while len(running) >= count:
            ready = yield {fd: event for _, wait in running.values() for fd, event in wait.items()}
            for index, (steps, wait) in list(running.items()):
                if not ready.isdisjoint(wait):
                    advance(index, steps, ready)

    try:
        for index, steps in enumerate(operations):
            advance(index, steps, None)
            yield from wait_until_fewer_than(width)
        yield from wait_until_fewer_than(1)
    finally:
        for steps, _ in running.values():
            steps.close()
    return [values[index] for index in range(len(values))]


def blocking(operation: Callable[P, Steps[T]]) -> Callable[P, T]:
    @functools.wraps(operation)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return run_blocking(operation(*arguments, **keywords))

    return call


def awaitable(operation: Callable[P, Steps[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return await run_in_loop(operation(*arguments, **keywords))

    return call


def name_operations(namespace: Mapping[str, Any], prefix: str = "") -> None:
    """Gives each call the name under which it is found, which is how pickle refers to it."""
    for name, value in namespace.items():
        function = value.__func__ if isinstance(value, staticmethod) else value
        if inspect.isgeneratorfunction(getattr(function, "__wrapped__", None)):
            function.__name__, function.__qualname__ = name, prefix + name


class Operations:
    """The base of a class whose methods come from `blocking` or `awaitable`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        name_operations(vars(cls), f"{cls.__qualname__}.")
