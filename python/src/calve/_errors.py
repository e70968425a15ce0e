"""The exceptions."""


class CalveError(Exception):
    """calve could not do what was asked. A guest's command that fails is a `Result` instead."""


class InvalidArgumentError(CalveError):
    """An option, or a file that was given, cannot be used."""


class SandboxNotFoundError(CalveError):
    """There is no such sandbox, or it has been removed."""


class SandboxExistsError(CalveError):
    """Another sandbox has the name."""


class SandboxStoppedError(CalveError):
    """The sandbox had stopped, or it stopped during the call."""


class SandboxSuspendedError(CalveError):
    """The sandbox is suspended, and this call does not resume it."""


class SandboxInterruptedError(CalveError):
    """The sandbox was suspended or rolled back during the call."""


class CheckpointNotFoundError(CalveError):
    """The sandbox has no checkpoint with the tag."""


class CalveTimeoutError(CalveError, TimeoutError):
    """A wait's timeout passed, or a guest did not start in time."""


class TransferError(CalveError):
    """A registry or a store could not be used."""


class GuestError(CalveError):
    """An operation failed in the guest, and the sandbox is unharmed."""


class GuestNotFoundError(GuestError, FileNotFoundError):
    """The guest has no such file, program or process."""


class GuestExistsError(GuestError, FileExistsError):
    """The path exists in the guest."""


class GuestPermissionError(GuestError, PermissionError):
    """The guest's user lacks the right."""


class GuestRefusedError(GuestError, ConnectionRefusedError):
    """Nothing listens on the guest's port."""


class UnsupportedError(GuestError):
    """The guest's agent cannot do it, as when its snapshot is from an earlier release."""


BY_KIND: dict[str, type[CalveError]] = {
    "invalid": InvalidArgumentError,
    "no_sandbox": SandboxNotFoundError,
    "sandbox_exists": SandboxExistsError,
    "stopped": SandboxStoppedError,
    "suspended": SandboxSuspendedError,
    "interrupted": SandboxInterruptedError,
    "no_checkpoint": CheckpointNotFoundError,
    "timed_out": CalveTimeoutError,
    "transfer": TransferError,
    "guest": GuestError,
    "guest_not_found": GuestNotFoundError,
    "guest_exists": GuestExistsError,
    "guest_permission": GuestPermissionError,
    "guest_refused": GuestRefusedError,
    "unsupported": UnsupportedError,
}
