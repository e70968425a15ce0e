"""Groups: sandboxes on one private network, which are saved and forked together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar, Unpack, cast

from calve import _lifetime
from calve._call import ask
from calve._errors import SandboxNotFoundError
from calve._options import GroupOptions, StrPath, flags, host_path, option_flags
from calve._sandbox import AsyncSandbox, BaseSandbox, Sandbox, remove_all, start_clones
from calve._steps import Operations, Steps, awaitable, blocking, run_blocking, run_in_loop

SandboxT = TypeVar("SandboxT", bound=BaseSandbox[Any, Any])
GroupT = TypeVar("GroupT")


@dataclass(frozen=True)
class BaseGroup(Operations, Generic[SandboxT, GroupT]):
    """Every operation, as steps. `Group` and `AsyncGroup` give them their public names."""

    name: str

    _sandbox_type: ClassVar[Callable[..., object]]

    def _members(self) -> Steps[dict[str, SandboxT]]:
        """The sandboxes that are in the group at present, by their hostnames."""
        found = yield from ask(["list", *flags(network=self.name)])
        handle = type(self)._sandbox_type
        return {it["hostname"]: cast(SandboxT, handle(it["name"], it["id"])) for it in found}

    def _member(self, hostname: str) -> Steps[SandboxT]:
        """The member that the others know by this name, or else `SandboxNotFoundError`."""
        members = yield from self._members()
        if hostname not in members:
            raise SandboxNotFoundError(f'the group "{self.name}" has no member "{hostname}"')
        return members[hostname]

    def _snapshot(
        self,
        folder: StrPath,
        *,
        when_ready: bool = False,
        member: str | None = None,
        timeout: float | None = None,
    ) -> Steps[None]:
        """Saves every member as of one instant, to the directory `folder`. They keep running.

        With `when_ready`, this first waits for a process in `member`, or else in the last to have
        joined, to read `/run/calve/ready`.
        """
        if not when_ready and (timeout is not None or member is not None):
            raise ValueError("member and timeout need when_ready")
        waiting = flags(when_ready=when_ready, member=member, timeout=timeout)
        yield from ask(["snapshot-group", *flags(group=self.name, output=folder), *waiting])

    def _fork(
        self,
        count: int,
        *,
        input: str | None = None,
        detach: bool = False,
        **options: Unpack[GroupOptions],
    ) -> Steps[list[GroupT]]:
        """Starts `count` copies, each on its own network. If any member fails, none is kept."""
        given = flags(group=True, parent=self.name, count=count)
        started = yield from start_clones(
            given + option_flags(GroupOptions, options), input, detach
        )
        names = dict.fromkeys(group for _, _, group in started)
        return [cast(GroupT, type(self)(name)) for name in names]

    def _remove(self) -> Steps[None]:
        """Removes every member, even if another cannot be removed."""
        yield from remove_all((yield from self._members()).values())

    def _enter(self) -> Steps[None]:
        for sandbox in (yield from self._members()).values():
            _lifetime.mark_in_with_block(sandbox.id)


@dataclass(frozen=True)
class _Factory(Generic[GroupT]):
    """The operation that makes a handle."""

    handle: Callable[[str], GroupT]

    def clone(
        self,
        snapshot: StrPath,
        *,
        input: str | None = None,
        detach: bool = False,
        **options: Unpack[GroupOptions],
    ) -> Steps[GroupT]:
        """Restores a group's snapshot on a new network. If any member fails, none is kept."""
        given = flags(group=True, snapshot=host_path(snapshot))
        given += option_flags(GroupOptions, options, escapes_number=True)
        [(_, _, group), *_] = yield from start_clones(given, input, detach)
        return self.handle(group)


_Blocking = BaseGroup[Sandbox, "Group"]
_Async = BaseGroup[AsyncSandbox, "AsyncGroup"]
_blocking_factory: "_Factory[Group]" = _Factory(lambda name: Group(name))
_async_factory: "_Factory[AsyncGroup]" = _Factory(lambda name: AsyncGroup(name))


class Group(_Blocking):
    """A handle to the sandboxes that were started with `network=name`, whichever those are.

    Leaving a `with` block removes them.
    """

    _sandbox_type = Sandbox

    def __enter__(self) -> Self:
        run_blocking(self._enter())
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    clone = staticmethod(blocking(_blocking_factory.clone))
    members = blocking(_Blocking._members)
    member = blocking(_Blocking._member)
    snapshot = blocking(_Blocking._snapshot)
    fork = blocking(_Blocking._fork)
    remove = blocking(_Blocking._remove)


class AsyncGroup(_Async):
    """As `Group`, with coroutines for asyncio. Leaving an `async with` block removes it."""

    _sandbox_type = AsyncSandbox

    async def __aenter__(self) -> Self:
        await run_in_loop(self._enter())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.remove()

    clone = staticmethod(awaitable(_async_factory.clone))
    members = awaitable(_Async._members)
    member = awaitable(_Async._member)
    snapshot = awaitable(_Async._snapshot)
    fork = awaitable(_Async._fork)
    remove = awaitable(_Async._remove)
