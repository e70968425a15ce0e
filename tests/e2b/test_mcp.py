"""`calve mcp`, driven by the official client."""

import asyncio
import base64
import json
import os
import re
from typing import Any

import mcp
from host import REPOSITORY, TIMEOUT, Host, eventually

TOOLS = "checkpoint fork read_file remove rollback run_code run_command write_file"
PNG = b"\x89PNG\r\n\x1a\n\xff"


async def act_as_an_agent(session: Any) -> None:
    async def call(tool: str, fails: bool = False, **arguments: object) -> str:
        result = await session.call_tool(tool, arguments)
        text = "".join(
            getattr(it, "text", None) or getattr(it, "data", "") for it in result.content
        )
        assert result.is_error == fails, text
        return text

    tools = (await session.list_tools()).tools
    assert sorted(tool.name for tool in tools) == TOOLS.split()
    assert all(tool.description and tool.input_schema["properties"] for tool in tools)

    await call("write_file", path="/work/note", content="one é")
    assert await call("run_command", command="cat note", cwd="/work") == "one é"
    assert await call("run_command", True, command="echo no >&2; exit 3") == "no\n[exit status: 3]"
    assert await call("run_command", True, command="sleep 1d", timeout=1) == "[timed out]"
    long = await call("run_command", command="echo start; head -c 99999 /dev/zero; echo end")
    assert re.fullmatch(r"start\n\0+\n\[\d+ bytes are left out\]\n\0+end\n", long)
    image = base64.b64encode(PNG).decode()
    await call("write_file", path="/a.png", content=image, base64=True)
    assert await call("read_file", path="/a.png") == image
    assert "No such file" in await call("read_file", True, path="/missing")
    assert "unknown field" in await call("fork", True, name="a")

    assert await call("run_code", code="x = 1; print('set'); x + 1") == "set\n2\n"
    assert "interrupted" in await call("run_code", True, code="while True: pass", timeout=1)
    await call("checkpoint", name="before")
    await call("run_code", code="x = 2; open('/work/note', 'w').write('two')")
    fork = await call("fork")
    await call("rollback", name="before")
    assert [await call("run_code", code="x", sandbox=it) for it in ("main", fork)] == ["1\n", "2\n"]
    assert await call("read_file", path="/work/note") == "one é"
    assert await call("read_file", path="/work/note", offset=1, sandbox=fork) == "wo"
    assert "limit is 2" in await call("fork", True)
    await call("remove", sandbox=fork)
    assert "no sandbox" in await call("run_command", True, command="true", sandbox=fork)
    assert "NameError" in await call("run_code", True, code="y")


async def cancel_a_command(session: Any) -> None:
    async def run(command: str, timeout: int = TIMEOUT) -> None:
        result = await session.call_tool("run_command", {"command": command, "timeout": timeout})
        assert not result.is_error, result

    endless = asyncio.create_task(run("echo $$ >/pid; exec sleep 1d", 10 * TIMEOUT))
    await run("until [ -s /pid ]; do sleep 0.1; done")
    endless.cancel()
    await run("while kill -0 $(cat /pid); do sleep 0.1; done")


def test_an_agent_works_undoes_and_forks_and_leaves_nothing(host: Host) -> None:
    page = (REPOSITORY / "docs/guides/mcp.md").read_text()
    shown = json.loads(re.findall(r"```json\n(.*?)```", page, re.DOTALL)[0])["mcpServers"]["calve"]
    line = " ".join([shown["command"], *shown["args"]]).replace("/home/me/py.snap", "base.snap")
    program, *arguments = host.command(f"exec {line} --max-sandboxes 2 2>>mcp-log")
    server = mcp.StdioServerParameters(command=program, args=arguments, env=dict(os.environ))

    async def connect() -> None:
        async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams) as session:
            await session.initialize()
            await act_as_an_agent(session)
            await cancel_a_command(session)

    asyncio.run(connect())
    eventually(lambda: "sb-" not in host.sh("calve ps"))
