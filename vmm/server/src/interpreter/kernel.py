"""Runs code for the host, in one namespace, with IPython if the guest has it.

A request is a line of JSON on standard input, and interrupts the one before if that still runs.
SIGURG says that one is waiting.
Each line on standard output is a request's id, a space, and a message in the form of E2B's code
interpreter. The code's own streams are pipes, so its child processes are heard too.
"""

from __future__ import annotations

import ast
import base64
import codecs
import contextlib
import importlib
import importlib.util
import io
import json
import linecache
import os
import queue
import re
import select
import signal
import sys
import threading
import time
import traceback
import types
from typing import Any, Callable, Iterator

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
}
# Well within what the host takes for a whole result.
MAX_JSON_LEN = 16 << 20
COLOR = re.compile(r"\x1b\[[0-9;]*m")


def plain_value(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return getattr(value, "isoformat", value.__str__)()


def json_form(value: object) -> object:
    """A list or a dict in JSON's types, or None if it holds something that has no such form."""

    def convert(item: Any) -> object:
        return item.tolist() if hasattr(item, "tolist") else item.isoformat()

    try:
        text = json.dumps(value, default=convert)
    except Exception:
        return None
    return json.loads(text) if len(text) <= MAX_JSON_LEN else None


def to_json(message: dict[str, Any]) -> str:
    try:
        return json.dumps(message, default=plain_value, allow_nan=False, skipkeys=True)
    except ValueError:
        # JavaScript cannot parse NaN.
        text = json.dumps(message, default=plain_value, skipkeys=True)
        return json.dumps(json.loads(text, parse_constant=lambda _: None))


class Channel:
    """The way to the host. Only its own thread writes there, so no interrupt can tear a line."""

    def __init__(self) -> None:
        self.request_id = "-"
        self.pid = os.getpid()
        self.host = open(os.dup(1), "wb")  # noqa: SIM115
        self.messages: queue.SimpleQueue[tuple[str, queue.SimpleQueue[None]]] = queue.SimpleQueue()
        self.wakeups, self.waker = os.pipe()
        self.streams: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for fd, name in (1, "stdout"), (2, "stderr"):
            # The writer stays open, so that the pipe has no end even if the code closes its fd.
            reader, writer = os.pipe()
            os.dup2(writer, fd)
            os.set_blocking(reader, False)
            self.streams[reader] = name, codecs.getincrementaldecoder("utf-8")("replace")
            file = io.BufferedWriter(io.FileIO(fd, "w", closefd=False))
            text = io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=True)
            setattr(sys, name, text)

    def send(self, **message: Any) -> None:
        """Sends all output so far, and then the message."""
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() == self.pid:
            # An interrupt could leave the lock of a threading.Event held.
            receipt: queue.SimpleQueue[None] = queue.SimpleQueue()
            self.messages.put((to_json(message), receipt))
            os.write(self.waker, b".")
            receipt.get()

    def send_result(self, formats: dict[str, Any], is_main: bool) -> None:
        fields = {FORMATS[kind]: value for kind, value in formats.items() if kind in FORMATS}
        extra = {kind: value for kind, value in formats.items() if kind not in FORMATS}
        text = fields.get("text")
        if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            fields["text"] = text[1:-1]
        self.send(type="result", is_main_result=is_main, extra=extra, **fields)

    def send_error(self, error: BaseException, trace: str) -> None:
        try:
            value = str(error)
        except Exception:
            value = ""
        self.send(type="error", name=type(error).__name__, value=value, traceback=trace)

    def pump(self) -> None:
        while True:
            if self.wakeups in select.select([self.wakeups, *self.streams], [], [])[0]:
                os.read(self.wakeups, 4096)
            messages = [self.messages.get() for _ in range(self.messages.qsize())]
            for reader, (name, decoder) in self.streams.items():
                with contextlib.suppress(BlockingIOError):
                    text = decoder.decode(os.read(reader, 1 << 20))
                    if text:
                        now = time.time_ns()
                        self.write(json.dumps({"type": name, "text": text, "timestamp": now}))
            for message, receipt in messages:
                self.write(message)
                receipt.put(None)

    def write(self, message: str) -> None:
        self.host.write(f"{self.request_id} {message}\n".encode())
        self.host.flush()


def plain_python(channel: Channel) -> Callable[[str, int], None]:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    flags = getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
    is_coroutine = 0x80
    loops: list[Any] = []

    def evaluate(tree: Any, name: str, mode: str) -> object:
        code = compile(tree, name, mode, flags, dont_inherit=True)
        value = eval(code, vars(module))
        if not code.co_flags & is_coroutine:
            return value
        if not loops:
            loops.append(importlib.import_module("asyncio").new_event_loop())
        return loops[0].run_until_complete(value)

    def run(source: str, count: int) -> None:
        name = f"<cell {count}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        try:
            tree: Any = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
            last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
            evaluate(tree, name, "exec")
            value = evaluate(ast.Expression(last.value), name, "eval") if last else None
            if value is not None:
                channel.send_result({"text/plain": repr(value)}, is_main=True)
        except BaseException as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_globals is globals():
                frames = frames.tb_next
            trace = traceback.format_exception(type(error), error, frames)
            channel.send_error(error, "".join(trace))

    return run


def ipython(channel: Channel) -> Callable[[str, int], None]:
    if importlib.util.find_spec("matplotlib_inline"):
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.display_page = True
    shells = importlib.import_module("IPython.core.interactiveshell")
    shell = shells.InteractiveShell.instance(config=config)
    format_object = shell.display_formatter.format
    traces: list[str] = []

    def format_with_data(value: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
        formats, metadata = format_object(value, *args, **options)
        table: Any = getattr(sys.modules.get("pandas"), "DataFrame", ())
        if isinstance(value, table):
            formats["e2b/data"] = {str(name): column.tolist() for name, column in value.items()}
        elif isinstance(value, (list, dict)):
            formats.setdefault("application/json", json_form(value))
        return formats, metadata

    def ignore(*args: object, **options: object) -> None:
        pass

    shell.display_formatter.format = format_with_data
    shell.displayhook.write_format_data = lambda data, *_, **__: channel.send_result(data, True)
    shell.display_pub.publish = lambda data, *_, **__: channel.send_result(data, False)
    shell._showtraceback = lambda _kind, _error, lines: traces.append("\n".join(lines))
    shell.displayhook.write_output_prompt = shell.display_pub.clear_output = ignore
    shell.enable_gui = ignore
    shell.ask_exit = sys.exit

    def run(source: str, count: int) -> None:
        traces.clear()
        outcome = shell.run_cell(source, store_history=True)
        if not outcome.success:
            error = outcome.error_before_exec or outcome.error_in_exec
            channel.send_error(error, COLOR.sub("", "\n".join(traces)))

    return run


@contextlib.contextmanager
def variables(added: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in added}
    try:
        os.environ.update(added)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Kernel:
    def __init__(self) -> None:
        self.host = open(os.dup(0), "rb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.channel = Channel()
        self.requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.latest: dict[str, Any] = {}
        self.is_running = False
        self.is_interrupted = False
        self.sandbox_env: dict[str, str] = {}

    def listen(self) -> None:
        for line in self.host:
            with contextlib.suppress(ValueError):
                self.latest = json.loads(line)
                if self.is_running:
                    # As at a terminal, the programs that it is waiting for get the signal too.
                    os.killpg(0, signal.SIGINT)
                    self.is_interrupted = True
                self.requests.put(self.latest)

    def on_interrupt(self, *_: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def let_listener_run(self, *_: object) -> None:
        """Code such as a regular expression's keeps the GIL, but runs the handlers of signals."""
        deadline = time.monotonic() + 10
        while self.is_running and not self.is_interrupted and time.monotonic() < deadline:
            time.sleep(0.01)

    def serve(self) -> None:
        # The threads inherit the mask, so that the signals wake this one.
        signals = [signal.SIGINT, signal.SIGURG]
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        for work in self.listen, self.channel.pump:
            threading.Thread(target=work, daemon=True).start()
        signal.signal(signal.SIGINT, self.on_interrupt)
        signal.signal(signal.SIGURG, self.let_listener_run)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        try:
            run = ipython(self.channel)
        except ImportError:
            run = plain_python(self.channel)
        sys.path.insert(0, "")
        count = 0
        while True:
            request = self.requests.get()
            if "code" in request:
                count += 1
                self.execute(request, run, count)

    def execute(self, request: dict[str, Any], run: Callable[[str, int], None], count: int) -> None:
        self.channel.request_id = request["id"]
        self.channel.send(type="number_of_executions", execution_count=count)
        # A clone of a snapshot has other variables than this process started with.
        os.environ.update(request["sandbox_env"].items() - self.sandbox_env.items())
        self.sandbox_env = request["sandbox_env"]
        try:
            with variables(request["env"]):
                try:
                    self.is_interrupted = False
                    self.is_running = True
                    if request is self.latest:
                        run(request["code"], count)
                finally:
                    self.is_running = False
        except BaseException as error:
            self.channel.send_error(error, traceback.format_exc())
        self.channel.send(type="end_of_execution")
        # The code has forked, and this is its child.
        if os.getpid() != self.channel.pid:
            os._exit(0)


if __name__ == "__main__":
    own_stderr = os.dup(2)
    try:
        Kernel().serve()
    except BaseException:
        os.write(own_stderr, traceback.format_exc().encode())
        os._exit(1)
