"""Secrets, with the probe guest, which makes no request."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import pytest
from support import eventually

from calve import AsyncSandbox, CalveError, InvalidArgumentError, Sandbox, Secret

KEY = Secret("KEY", "a.test", "sk-the-value")


@pytest.fixture
def probe(monkeypatch: pytest.MonkeyPatch) -> str:
    """The probe as a kernel, and roots for which any certificate will do."""
    golden = Path(__file__).parents[2] / "resources/golden/0.2.0/files.tar.xz"
    subprocess.run(["tar", "-xf", golden, "layers/probe"], check=True)
    Path("roots.pem").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    monkeypatch.setenv("SSL_CERT_FILE", "roots.pem")
    return "layers/probe"


def secrets_of(sandbox: Sandbox) -> list[str]:
    return [f"{it['name']}@{it['host']}" for it in (sandbox.info() or {})["secrets"]]


def test_secrets_come_from_a_value_or_a_variable_and_can_be_given_again(
    probe: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("OTHER", "sk-the-other")
    secrets: list[str | Secret] = [KEY, "OTHER@b.test:8443"]
    with Sandbox.create(kernel=probe, memory_mib=32, net="user", secrets=secrets) as sandbox:
        assert secrets_of(sandbox) == ["KEY@a.test", "OTHER@b.test:8443"]
        sandbox.snapshot("snap")
        with Sandbox.clone("snap", secrets=secrets) as clone:
            assert secrets_of(clone) == secrets_of(sandbox)

        # A sandbox that runs takes only the values that it has.
        changed = [Secret("KEY", "a.test", "sk-the-next")]
        sandbox.give_secrets(secrets)

        async def give() -> None:
            await (await AsyncSandbox.connect(sandbox.name)).give_secrets(changed)

        with pytest.raises(InvalidArgumentError, match="is running"):
            asyncio.run(give())
        with contextlib.suppress(CalveError):
            sandbox.exec(["poweroff"])
        eventually("it has stopped", lambda: (sandbox.info() or {})["state"] == "stopped")
        asyncio.run(give())


def test_a_bad_secret_is_refused_and_not_quoted(snapshot: Path) -> None:
    assert KEY.value not in repr(KEY)
    for value, cause in ("sk-a\nb", "line break"), ("sk-a\0b", "NUL"):
        with pytest.raises((InvalidArgumentError, ValueError), match=cause) as raised:
            Sandbox.clone(snapshot, secrets=[Secret("KEY", "a.test", value)])
        assert "sk-a" not in str(raised.value)
    with pytest.raises(TypeError, match="is a list"):
        Sandbox.clone(snapshot, secrets="KEY@a.test")
