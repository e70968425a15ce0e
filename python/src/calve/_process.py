"""Handles to detached processes."""

from dataclasses import dataclass
from signal import SIGKILL
from typing import Any

from calve._call import ask
from calve._options import flags
from calve._output import OnOutput, OutputStream, Result, collect, open_output
from calve._steps import Operations, Steps, awaitable, blocking


@dataclass(frozen=True)
class BaseProcess(Operations):
    _sandbox: str
    id: int
    """Its id in its sandbox, and in every fork and clone of that."""
    pid: int
    """Its pid in the guest."""

    def _words(self, *words: str) -> list[str]:
        return ["on", self._sandbox, "process", str(self.id), *words]

    def _info(self) -> Steps[dict[str, Any]]:
        """Its object in `calve process ls --json`."""
        return dict((yield from ask(self._words("info"))))

    def _output(self, offset: int = 0) -> Steps[OutputStream]:
        """Its output from `offset`, or from the earliest that the guest keeps, until it ends."""
        return (yield from open_output(self._words("follow", *flags(offset=offset))))

    def _wait(
        self,
        timeout: float | None = None,
        *,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
    ) -> Steps[Result]:
        """Waits for it to end. A timeout or a cancellation leaves it running."""
        stream = yield from open_output(self._words("follow", *flags(offset=0, timeout=timeout)))
        return (yield from collect(stream, on_stdout, on_stderr))

    def _write(self, data: bytes, *, timeout: float | None = None) -> Steps[None]:
        """Writes to its input or its terminal, and waits until that has taken it all."""
        yield from ask(self._words("write", *flags(timeout=timeout)), data)

    def _close_stdin(self) -> Steps[None]:
        """Ends its input. A terminal gets Ctrl-D."""
        yield from ask(self._words("close-input"))

    def _send_signal(self, signal: int) -> Steps[None]:
        """Sends a signal to its process group."""
        yield from ask(self._words("signal", "--", str(int(signal))))

    def _terminate(self, kill_after: float = 2) -> Steps[None]:
        """Sends SIGTERM to all that it has started, and returns. SIGKILL follows `kill_after`."""
        yield from ask(self._words("terminate", "--", f"{kill_after:f}"))

    def _kill(self) -> Steps[None]:
        """Sends SIGKILL to all that it has started."""
        yield from self._send_signal(SIGKILL)

    def _resize(self, rows: int, columns: int) -> Steps[None]:
        """Changes the size of its terminal."""
        yield from ask(self._words("resize", "--", str(rows), str(columns)))


class Process(BaseProcess):
    """A detached process. Dropping the handle leaves it running."""

    info = blocking(BaseProcess._info)
    output = blocking(BaseProcess._output)
    wait = blocking(BaseProcess._wait)
    write = blocking(BaseProcess._write)
    close_stdin = blocking(BaseProcess._close_stdin)
    send_signal = blocking(BaseProcess._send_signal)
    terminate = blocking(BaseProcess._terminate)
    kill = blocking(BaseProcess._kill)
    resize = blocking(BaseProcess._resize)


class AsyncProcess(BaseProcess):
    """As `Process`, with coroutines."""

    info = awaitable(BaseProcess._info)
    output = awaitable(BaseProcess._output)
    wait = awaitable(BaseProcess._wait)
    write = awaitable(BaseProcess._write)
    close_stdin = awaitable(BaseProcess._close_stdin)
    send_signal = awaitable(BaseProcess._send_signal)
    terminate = awaitable(BaseProcess._terminate)
    kill = awaitable(BaseProcess._kill)
    resize = awaitable(BaseProcess._resize)
