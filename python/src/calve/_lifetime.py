"""Starts sandboxes as this process's own, and lets go of them when it exits normally."""

import atexit
from collections.abc import Iterable, Sequence
from contextlib import suppress

from calve._call import Call, ask
from calve._errors import CalveError
from calve._server import Server, owners
from calve._steps import Steps, run_blocking

_in_with_blocks: set[str] = set()


def start(words: Sequence[str], frames: Sequence[bytes], detach: bool) -> Steps[list[list[str]]]:
    """Returns each sandbox's name, id and group. If it is cancelled, the server removes them."""
    with Call() as call:
        yield from call.start(words, *frames)
        event = yield from call.receive()
        assert event
        started: list[list[str]] = event[0]
        # This confirms them. The server answers at once, and to yield would let a cancellation
        # lose them.
        yield from call.send(b"")
        owners.update({id: call.server for _, id, _ in started})
        run_blocking(call.finish())
    if detach:
        run_blocking(release(id for _, id, _ in started))
    return started


def release(ids: Iterable[str]) -> Steps[None]:
    """These sandboxes will not be removed when this process dies."""
    by_server: dict[Server, list[str]] = {}
    for id in ids:
        _in_with_blocks.discard(id)
        if server := owners.pop(id, None):
            by_server.setdefault(server, []).append(id)
    for server, owned in by_server.items():
        # A server that has been killed removes nothing anyway.
        if not server.has_ended():
            yield from ask(["release", "--", *owned], server=server)


def mark_in_with_block(id: str | None) -> None:
    if id and id in owners:
        _in_with_blocks.add(id)


@atexit.register
def _before_exit() -> None:
    """Sandboxes keep running unless they are in an unfinished `with` block."""
    with suppress(CalveError):
        run_blocking(release(set(owners) - _in_with_blocks))
