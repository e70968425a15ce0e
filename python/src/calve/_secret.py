"""Secrets, which a guest can use but never sees."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Secret:
    """A value that calve puts in place of a placeholder, in HTTPS request headers to one host."""

    name: str
    """The guest's variable that holds the placeholder."""
    host: str
    """A DNS name, with `:PORT` unless that is 443."""
    value: str = field(repr=False)


def secret_flags(secrets: Sequence[str | Secret]) -> list[str]:
    """A text is `NAME@HOST`, and takes its value from this process's variable."""
    if not isinstance(secrets, Sequence) or isinstance(secrets, str):
        raise TypeError("secrets is a list, such as ['API_KEY@api.example.com']")
    words = []
    for secret in secrets:
        if isinstance(secret, Secret):
            parts = [secret.name, secret.host, secret.value]
            if not all(isinstance(part, str) for part in parts):
                raise TypeError("a secret's name, host and value must each be a str")
            words += [f"--secret-part={part}" for part in parts]
        else:
            words.append(f"--secret={secret}")
    if any("\0" in word for word in words):
        raise ValueError("a secret contains a NUL")
    return words
