"""A command's output, as it comes and as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from calve._call import Call
from calve._steps import Steps
from calve._stream import Stream, open_call

MAX_KEPT_BYTES = 16 << 20
"""How much of each of a command's streams is kept, as with `calve clone --json`."""

OnOutput = Callable[[bytes], object]


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a guest's command ended."""

    exit_code: int
    """The command's own status; 120 to 123 if the guest stopped while it ran; 124 after a timeout;
    126 or 127 if it could not be run; 128 + N if signal N killed it."""
    stdout: bytes
    stderr: bytes
    truncated: bool = False
    """Whether it wrote more than is kept."""
    timed_out: bool = False
    """Whether its timeout ended it."""
    error: str | None = None
    """Why it has no status of its own, such as a missing program. None if it has one."""
    out_of_memory: bool = False
    """Whether the guest's kernel killed it for lack of memory."""


@dataclass(frozen=True)
class Output:
    """A piece of what a command wrote. It may end within a line or a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class OutputStream(Stream[Output]):
    """A command's output as it comes."""

    offset: int
    """How many bytes the command wrote, to both streams together, before the next piece."""

    def __init__(self, call: Call, first: Any) -> None:
        super().__init__(call, Output)
        self.offset = first["offset"] if first else 0
        if not first:
            self.close()

    @property
    def result(self) -> Result | None:
        """How the command ended, with no output in it. None until all has been read."""
        return self._result(b"", b"", False) if self._call.value else None

    def _next(self) -> Steps[Output | None]:
        if output := (yield from super()._next()):
            self.offset += len(output.data)
        return output

    def _result(self, stdout: bytes, stderr: bytes, truncated: bool) -> Result:
        outcome = self._call.value
        return Result(
            exit_code=outcome["exit_code"],
            stdout=stdout,
            stderr=stderr,
            truncated=truncated,
            timed_out=outcome["outcome"] == "timed_out",
            error=outcome["error"],
            out_of_memory=outcome.get("out_of_memory", False),
        )


def open_output(words: Sequence[str], *frames: bytes) -> Steps[OutputStream]:
    return OutputStream(*(yield from open_call(words, *frames)))


def collect(
    stream: OutputStream, on_stdout: OnOutput | None = None, on_stderr: OnOutput | None = None
) -> Steps[Result]:
    """Reads the stream to its end. The callbacks get all of it, even past what is kept."""
    kept, truncated = {"stdout": bytearray(), "stderr": bytearray()}, stream.offset > 0
    with stream:
        while output := (yield from stream._next()):
            space = MAX_KEPT_BYTES - len(kept[output.stream])
            kept[output.stream] += output.data[:space]
            truncated |= len(output.data) > space
            if callback := on_stdout if output.stream == "stdout" else on_stderr:
                callback(output.data)
    return stream._result(bytes(kept["stdout"]), bytes(kept["stderr"]), truncated)
