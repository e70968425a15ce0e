"""Keyword arguments, and their translation into the words of a request."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from calve._secret import Secret, secret_flags

StrPath = str | os.PathLike[str]


class CommandOptions(TypedDict, total=False):
    """How a command runs. Given to a new sandbox, they are the defaults of all its commands."""

    env: Mapping[str, str | None]
    """A value of None is taken from this process. Values never show in the host's process list."""
    workdir: str
    user: str


class Limits(TypedDict, total=False):
    """How fast a sandbox may work. None lifts a limit, such as one that a fork would inherit."""

    cpu_limit: float | None
    """In CPUs, such as 0.5."""
    disk_rate: int | None
    """In bytes a second."""
    disk_iops: int | None
    net_rate: int | None
    """In bytes a second, in each direction."""


class Rules(TypedDict, total=False):
    """What the user network reaches. A rule is a name, `*.name`, an address, a range or `private`.

    It may end in `:PORT`. The more specific rule wins, and `deny` wins a tie.
    """

    allow: Sequence[str]
    """Once a name or a public address is allowed, no other is."""
    deny: Sequence[str]
    reset_rules: bool
    """First remove all the rules that the sandbox has, or would inherit."""


class UpdateOptions(Limits, Rules, total=False):
    """Changes to a sandbox. What is not given stays as it is."""

    ttl: float | None
    """Seconds from now until the sandbox is removed, or None for never."""
    labels: Mapping[str, str | None]
    """A value of None removes the label."""
    remove_rules: Sequence[str]


class SandboxOptions(CommandOptions, Limits, Rules, total=False):
    """Options for a new sandbox, whether it boots or is cloned."""

    name: str
    net: Literal["none", "tap", "user"]
    network: str
    """The name of a group to join, whose members find each other by name on a private network."""
    publish: Sequence[str]
    """Ports to forward, each as `[ADDRESS:]PORT:GUEST_PORT`. PORT 0 is any that is free."""
    share: Sequence[str]
    """Directories to mount, each as `HOST:GUEST[:ro]`."""
    secrets: Sequence[str | Secret]
    """Each a `Secret`, or `NAME@HOST` for the value of this process's variable NAME."""
    ttl: float
    """Seconds until the sandbox is removed."""
    idle_suspend: float
    """Seconds without use after which the sandbox is suspended. A job does not take it."""
    labels: Mapping[str, str]


class CloneOptions(SandboxOptions, total=False):
    """Options for a clone, a fork or a job."""

    keep_random_state: bool
    """Do not reseed Python's random number generators, so every clone draws the same numbers."""


class GroupOptions(CloneOptions, total=False):
    """Options for the copy of a group. `name` is the new group's, and `network` is refused."""

    member: str
    """The hostname of the member that gets the published ports. By default it is the last."""


def option_flags(
    kind: type, options: Mapping[str, Any], *, escapes_number: bool = False
) -> list[str]:
    """An option that `kind` lacks is a `TypeError`.

    `escapes_number` stops calve from replacing `{i}` in the values of variables and labels.
    """
    known = getattr(kind, "__optional_keys__", ())
    if unknown := [name for name in options if name not in known]:
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    plain = dict(options)
    env = _pairs("an environment variable", plain.pop("env", None) or {}, escapes_number)
    secrets = secret_flags(plain.pop("secrets", None) or [])
    labels = plain.pop("labels", None) or {}
    rules = _rule_flags(plain, is_update=kind is UpdateOptions)
    for name, value in plain.items():
        if value is None and (kind is UpdateOptions or name in Limits.__optional_keys__):
            plain[name] = "none"
        elif name in ("disk_rate", "net_rate"):
            plain[name] = f"{value / 1024:.10f}K"
    removed = [key for key, value in labels.items() if value is None]
    kept = {key: value for key, value in labels.items() if value is not None}
    words = flags(**plain, env=env, remove_label=removed)
    return words + rules + label_flags(kept, escapes_number) + secrets


def _rule_flags(options: dict[str, Any], is_update: bool) -> list[str]:
    """Takes the network rules out of `options`."""
    rules = {name: options.pop(name, None) for name in ("allow", "deny", "reset_rules")}
    starts_over = not is_update or rules["reset_rules"]
    if starts_over and rules["allow"] is not None and not rules["allow"]:
        raise ValueError("an empty `allow` closes nothing; to close all, pass deny=['public']")
    return flags(**rules, remove_rule=options.pop("remove_rules", None))


def label_flags(labels: Mapping[str, str | None], escapes_number: bool = False) -> list[str]:
    return flags(label=_pairs("a label", labels, escapes_number))


def _pairs(what: str, values: Mapping[str, str | None], escapes_number: bool) -> list[str]:
    pairs = []
    for name, value in values.items():
        if "=" in name:
            raise ValueError(f"{what}'s name cannot contain '=': {name!r}")
        text = f"{value}".replace("{i}", "{{i}}") if escapes_number else value
        pairs.append(name if value is None else f"{name}={text}")
        if "\0" in pairs[-1]:
            raise ValueError(f"{what}, {name!r}, contains a NUL")
    return pairs


def input_frames(input: str | None) -> tuple[list[str], list[bytes]]:
    """The flag and the frame that carry a clone's input."""
    return ([], []) if input is None else (["--has-input"], [input.encode()])


def flags(**values: object) -> list[str]:
    """Writes each value as `--name=value`, so that none can be mistaken for a flag."""
    arguments = []
    for name, value in values.items():
        flag = "--" + name.replace("_", "-")
        for item in _values(value):
            arguments.append(flag if item is True else f"{flag}={item}")
    return arguments


def _values(value: object) -> list[object]:
    match value:
        case None | False:
            return []
        case os.PathLike():
            return [os.fspath(value)]
        case float():
            return [f"{value:f}"]
        case Sequence() if not isinstance(value, str):
            return list(value)
        case _:
            return [value]


def command_arguments(command: Sequence[str]) -> list[str]:
    """The guest's command, as the last words of a request."""
    if isinstance(command, str):
        raise TypeError(f"a command is a list of words, such as ['sh', '-c', {command!r}]")
    return ["--", *command]


def host_path(path: StrPath) -> str:
    """Makes the path absolute, and keeps a final `/.`, which matters to a copy."""
    return os.path.join(os.getcwd(), path)


def snapshot_source(snapshot: StrPath) -> str:
    """A store's URL as it is, or a directory's absolute path, which other processes can use."""
    text = os.fspath(snapshot)
    return text if re.match(r"\w+://", text) else host_path(text)
