"""Jailed microVM sandboxes, snapshots and clones, through the `calve` program.

The package runs in your program, and starts one `calve` in the background to make its calls. It
trusts that program, and treats whatever a guest prints as data.
"""

from calve._errors import (
    CalveError,
    CalveTimeoutError,
    CheckpointNotFoundError,
    GuestError,
    GuestExistsError,
    GuestNotFoundError,
    GuestPermissionError,
    GuestRefusedError,
    InvalidArgumentError,
    SandboxExistsError,
    SandboxInterruptedError,
    SandboxNotFoundError,
    SandboxStoppedError,
    SandboxSuspendedError,
    TransferError,
    UnsupportedError,
)
from calve._files import AsyncFiles, Change, FileInfo, Files
from calve._group import AsyncGroup, Group
from calve._job import Job, run, run_async, run_batch, run_batch_async
from calve._options import (
    CloneOptions,
    CommandOptions,
    GroupOptions,
    Limits,
    SandboxOptions,
    UpdateOptions,
)
from calve._output import Output, OutputStream, Result
from calve._ports import Port
from calve._process import AsyncProcess, Process
from calve._sandbox import AsyncSandbox, AsyncSandboxes, Sandbox, Sandboxes
from calve._secret import Secret
from calve._stream import Stream

__all__ = [
    "AsyncFiles",
    "AsyncGroup",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSandboxes",
    "CalveError",
    "CalveTimeoutError",
    "Change",
    "CheckpointNotFoundError",
    "CloneOptions",
    "CommandOptions",
    "FileInfo",
    "Files",
    "Group",
    "GroupOptions",
    "GuestError",
    "GuestExistsError",
    "GuestNotFoundError",
    "GuestPermissionError",
    "GuestRefusedError",
    "InvalidArgumentError",
    "Job",
    "Limits",
    "Output",
    "OutputStream",
    "Port",
    "Process",
    "Result",
    "Sandbox",
    "SandboxExistsError",
    "SandboxInterruptedError",
    "SandboxNotFoundError",
    "SandboxOptions",
    "SandboxStoppedError",
    "SandboxSuspendedError",
    "Sandboxes",
    "Secret",
    "Stream",
    "TransferError",
    "UnsupportedError",
    "UpdateOptions",
    "run",
    "run_async",
    "run_batch",
    "run_batch_async",
]
