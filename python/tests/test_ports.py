"""Published ports, and streams to a guest's servers."""

import asyncio
import socket
from pathlib import Path

import pytest

from calve import AsyncSandbox, CalveError, InvalidArgumentError, Port, Sandbox, UnsupportedError


def test_ports_are_listed_added_and_removed(snapshot: Path) -> None:
    with Sandbox.clone(snapshot, publish=["0:80"]) as sandbox:
        [first] = sandbox.ports()
        assert first == Port("127.0.0.1", first.port, 80)
        second = sandbox.publish(81, address="127.0.0.2", port=first.port)
        assert sandbox.ports() == [first, Port("127.0.0.2", first.port, 81)]
        with pytest.raises(CalveError, match="in use"):
            sandbox.publish(82, port=first.port)
        with pytest.raises(InvalidArgumentError):
            sandbox.publish(65536)

        sandbox.unpublish(second)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((second.address, second.port))
        asyncio.run(AsyncSandbox(sandbox.name).unpublish(first.port))
        assert sandbox.ports() == []
        with pytest.raises(InvalidArgumentError, match="does not have"):
            sandbox.unpublish(first.port)
        # The probe guest relays nothing.
        with pytest.raises(UnsupportedError):
            sandbox.open_connection(80)
