"""Templates that the SDK builds."""

from pathlib import Path
from typing import Any

import e2b
import e2b_code_interpreter as interpreter
import pytest
from clients import PATIENT
from e2b import Template
from host import TIMEOUT, Host

SIZE = {"cpu_count": 1, "memory_mb": 128}
AWKWARD = 'it\'s "two"\nlines \\'


def output(sandbox: Any, command: str) -> str:
    return str(sandbox.commands.run(command, timeout=TIMEOUT).stdout)


def test_a_template_is_built_started_tagged_and_built_upon(host: Host, tmp_path: Path) -> None:
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/a.txt").write_text("a\n")
    (tmp_path / "$b c").write_text("b\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_image("tiny")
        .set_envs({"ONE": AWKWARD, "TWO": "$ONE!"})
        .run_cmd('echo "$(id -un) $PWD" | tee first')
        .copy("src/**/*.txt", "texts/")
        .copy("$b c", "/srv/$b c", user="root", mode=0o600)
        .set_user("app")
        .set_workdir("/work")
        .run_cmd("id -un >/second", user="root")
        .set_start_cmd("echo $$ >started; exec sleep 1d", e2b.wait_for_file("started"))
    )
    log: list[Any] = []
    built = Template.build(template, "app:v1", tags=["default"], on_build_logs=log.append, **SIZE)
    messages = [entry.message for entry in log]
    assert messages.count("user /home/user") == 1
    assert any(message.startswith("[7/7] RUN id -un") for message in messages)
    assert (Template.exists("app"), Template.exists("other")) == (True, False)

    host.restart_server()
    assert Template.get_build_status(built).status.value == "ready"
    with e2b.Sandbox.create("app", **PATIENT) as sandbox:
        checks = """echo $USER $PWD "$TWO"; kill -0 $(cat started)
            cat /second /home/user/texts/deep/a.txt; stat -c '%U %a' /srv/*b\\ c"""
        assert output(sandbox, checks) == f"app /work {AWKWARD}!\nroot\na\nroot 600\n"
        with pytest.raises(e2b.SandboxException, match="needs python3"):
            interpreter.Sandbox.connect(sandbox.sandbox_id).create_code_context()

    assert Template.assign_tags("app:v1", "stable").build_id == built.build_id
    Template.remove_tags("app", "v1")
    assert sorted(it.tag for it in Template.get_tags("app")) == ["default", "stable"]
    failing = Template().from_template("app:stable").run_cmd("cat /second; pwd; exit 7")
    with pytest.raises(e2b.BuildException, match="status 7, after:\nroot\n/work\n"):
        Template.build(failing, "other", **SIZE)
    with pytest.raises(e2b.BuildException, match="--base-image"):
        Template.build(Template().from_image("localhost:1/a"), "other", **SIZE)
    assert not Template.exists("other")
    assert e2b.Sandbox.delete_snapshot("app")
    assert "calve-template" not in host.sh("calve images")


def test_steps_outlast_a_failed_start_and_run_again_if_they_skip_the_cache() -> None:
    def has_run(template: Any, **options: bool) -> bool:
        log: list[Any] = []
        template = template.run_cmd("echo $((6 * 7))").set_start_cmd("exit 5", "false")
        with pytest.raises(e2b.BuildException, match="status 5"):
            Template.build(template, "failing", on_build_logs=log.append, **SIZE, **options)
        return "42" in [entry.message for entry in log]

    assert has_run(Template().from_image("tiny"))
    assert not has_run(Template().from_image("tiny"))
    assert has_run(Template().from_image("tiny").skip_cache())
    assert has_run(Template().from_image("tiny"), skip_cache=True)
