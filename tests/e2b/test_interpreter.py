"""`run_code`, with plain Python and with IPython."""

import base64
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import e2b
import pytest
from clients import PATIENT, Blocking, answer, envd_headers
from e2b_code_interpreter import AsyncSandbox, Sandbox
from host import REPOSITORY, TIMEOUT, Host


@pytest.fixture(scope="module")
def plain() -> Iterator[Any]:
    with Sandbox.create("base", envs={"A": "sandbox"}, **PATIENT) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def rich() -> Iterator[Any]:
    with Sandbox.create(envs={"A": "sandbox"}, **PATIENT) as sandbox:
        yield sandbox


@pytest.mark.parametrize("template", ["plain", "rich"])
def test_code_keeps_its_state_through_errors_and_interrupts(template: str, request: Any) -> None:
    sandbox = request.getfixturevalue(template)
    code = """import os, sys, time
x = 6
print(os.getcwd(), os.environ["A"], "\\u2028é")
os.system("echo child")
print("complaint", file=sys.stderr, end="")
str(x * 7)"""
    first = sandbox.run_code(code, envs={"A": "own"})
    assert "".join(first.logs.stdout) == "/home/user own \u2028é\nchild\n"
    assert (first.logs.stderr, first.text, first.execution_count) == (["complaint"], "42", 1)
    error = sandbox.run_code("def f():\n  return 1 / 0\nf()", language="python").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback
    assert "\x1b" not in error.traceback
    assert sandbox.run_code("(").error.name == "SyntaxError"

    class HangUp(Exception):
        pass

    def hang_up(_: object) -> None:
        raise HangUp

    # The output comes while the code runs, which it would do for hours.
    with pytest.raises(HangUp):
        sandbox.run_code("x += 1; print('started'); time.sleep(9999)", on_stdout=hang_up)
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("while True: pass", timeout=1)
    assert sandbox.run_code("import re").error is None
    # No other thread runs during a match.
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("re.match('(a+)+$', 'a' * 99 + 'b')", timeout=3)
    later = "async def g(): return x, os.environ['A']\nawait g()"
    assert sandbox.run_code(later).text == "(7, 'sandbox')"
    assert sandbox.commands.list() == []


def test_contexts_are_apart_and_calls_on_one_queue(plain: Any) -> None:
    sandbox = Blocking(AsyncSandbox).connect(plain.sandbox_id, request_timeout=TIMEOUT)
    context = sandbox.create_code_context(cwd="/tmp")
    assert [(it.language, it.cwd) for it in sandbox.list_code_contexts()] == [
        ("python", "/home/user"),
        ("python", "/tmp"),
    ]
    assert sandbox.run_code("import os, time; n = 0; x", context=context).error.name == "NameError"
    code = "m = n; time.sleep(0.2); n = m + 1; n"
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda _: plain.run_code(code, context=context).text, range(3))
        assert sorted(runs) == ["1", "2", "3"]
    assert sandbox.run_code("os._exit(3)", context=context).error.name == "DeadKernelError"
    assert sandbox.run_code("n = 1; n", context=context).text == "1"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("n", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)
    with pytest.raises(e2b.SandboxException, match="only python"):
        sandbox.run_code("1", language="r")
    headers = envd_headers(plain) | {"E2b-Sandbox-Port": "49999"}
    status, lines = answer("POST", "/execute", headers, rb'{"code": "print(); \"\u2028\u00e9\""}')
    assert (status, lines.isascii(), b"\n\n" in lines, lines[-1:]) == (200, True, False, b"\n")


def test_variables_outlast_the_server_a_pause_and_a_fork(host: Host, plain: Any) -> None:
    plain.run_code("import os, random; kept = 5")
    plain.pause()
    host.restart_server()
    plain.connect(timeout=3000)
    [fork] = plain.fork(**PATIENT)
    code = "print(kept, os.environ['E2B_SANDBOX_ID']); random.random()"
    with fork:
        runs = {sandbox.sandbox_id: sandbox.run_code(code) for sandbox in (plain, fork)}
    assert ["".join(run.logs.stdout) for run in runs.values()] == [f"5 {id}\n" for id in runs]
    assert len({run.text for run in runs.values()}) == 2


def test_ipython_has_magics_tables_and_figures(rich: Any) -> None:
    assert rich.commands.run("echo $0", timeout=TIMEOUT).stdout == "/bin/bash\n"
    assert "".join(rich.run_code("!echo shell\n%cd -q /tmp").logs.stdout).strip() == "shell"
    code = """import pandas, matplotlib.pyplot as plot
plot.plot([0, 1])
plot.show()
pandas.DataFrame({"a": [1.5, None], "b": pandas.to_datetime(["2020-01-02"] * 2)})"""
    execution = rich.run_code(code, timeout=3 * TIMEOUT)
    assert execution.error is None
    figure, table = execution.results
    assert (base64.b64decode(figure.png)[:4], figure.is_main_result) == (b"\x89PNG", False)
    assert table.data == {"a": [1.5, None], "b": ["2020-01-02T00:00:00"] * 2}
    assert ("<table" in table.html, table.is_main_result) == (True, True)
    code = "display([object()]); {1: pandas.Series([2]).values, 'b': float('nan')}"
    assert [it.json for it in rich.run_code(code).results] == [None, {"1": [2], "b": None}]


def test_the_guides_program_prints_what_the_guide_shows() -> None:
    page = (REPOSITORY / "docs/guides/e2b.md").read_text()
    [(program, output)] = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL)
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == output
