"""Keyword arguments, and the words of calve's command line that they become."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, get_type_hints

from calve._program import StrPath


class CommandOptions(TypedDict, total=False):
    """How a command runs. Given to a new sandbox, they are the defaults of all its commands."""

    env: Mapping[str, str | None]
    """None takes the value from this process, which keeps it out of the process list."""
    workdir: str
    user: str


class SandboxOptions(CommandOptions, total=False):
    """What a new sandbox is given, whether it boots or is cloned."""

    name: str
    net: Literal["none", "tap", "user"]
    publish: Sequence[str]
    """Ports to forward, each as `[ADDRESS:]PORT:GUEST_PORT`."""
    share: Sequence[str]
    """Folders to mount, each as `HOST:GUEST[:ro]`."""
    ttl: float
    """Seconds until it is removed."""


def option_flags(kind: type, options: Mapping[str, object]) -> list[str]:
    """The flags for keyword arguments of this `TypedDict`. Any other is refused, as by Python."""
    known = get_type_hints(kind)
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    return flags(**options)


def flags(**values: object) -> list[str]:
    """A `--name=value` for each value, so that none can be taken for a flag. calve checks them."""
    return [f"--{name}={one}" for name, value in values.items() for one in _values(value)]


def _values(value: object) -> list[object]:
    match value:
        case None:
            return []
        case Mapping():
            if bad := [name for name in value if "=" in name]:
                raise ValueError(f"a variable's name cannot have '=' in it: {bad[0]!r}")
            return [name if text is None else f"{name}={text}" for name, text in value.items()]
        case os.PathLike():
            return [os.fspath(value)]
        case float():
            return [f"{value:f}"]
        case Sequence() if not isinstance(value, str):
            return list(value)
        case _:
            return [value]


def words(command: Sequence[str]) -> list[str]:
    """The end of calve's command line."""
    if isinstance(command, str):
        raise TypeError(f"a command is a list of words, such as ['sh', '-c', {command!r}]")
    return ["--", *command]


def host_path(path: StrPath) -> str:
    """Spelled so that it is taken neither for a flag nor for `SANDBOX:PATH`."""
    return os.path.join(os.getcwd(), path)


def snapshot_source(snapshot: StrPath) -> str:
    """A URL in a store, or a folder by a path that means the same in any process."""
    text = os.fspath(snapshot)
    return text if re.match(r"\w+://", text) else host_path(text)
