"""The KVM host under test, which is this machine or a lab, and `calve serve` on it."""

import contextlib
import os
import random
import secrets
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import remote

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
# Enough for a busy machine that emulates its KVM.
TIMEOUT = 300
IS_THOROUGH = os.environ.get("CALVE_TEST_THOROUGH") == "1"
LAB_ADDRESS = "10.0.2.15"


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)


def free_port() -> int:
    """It is below the range from which the kernel gives ports to others."""
    while True:
        port = random.randrange(20_000, 30_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Host:
    def __init__(self, shell_port: int, api_port: int, address: str) -> None:
        self.shell_port, self.api_port, self.address = shell_port, api_port, address
        self.directory = "/"
        self.url = f"http://127.0.0.1:{api_port}"
        self.server_pid: int | None = None

    def prepared(self, script: str) -> str:
        return f"cd {self.directory}; export CALVE_HOME=$PWD/home PATH=$PWD:$PATH\n{script}"

    def sh(self, script: str) -> str:
        script = self.prepared(f"{script}\necho @done")
        with remote.connect(self.shell_port, f"exec 2>&1; {script}") as connection:
            output = connection.makefile(errors="replace").read()
        assert output.endswith("@done\n"), output
        return output.removesuffix("@done\n").strip()

    def command(self, script: str) -> list[str]:
        """A command line for this machine that runs the script there."""
        run = ["run", str(self.shell_port), self.prepared(script)]
        return [sys.executable, str(HERE / "remote.py"), *run]

    def make_templates(self) -> None:
        """`base` lacks bash, IPython and the account `user`, and `rich` has them."""
        binaries, kernel, plain, rich = (
            shlex.quote(os.environ[f"CALVE_{name}"])
            for name in ["BIN_DIR", "TEST_SMALL_KERNEL", "TEST_ROOTFS", "TEST_IPYTHON_ROOTFS"]
        )
        self.sh(f"""cp {binaries}/calve .
            mkdir -p home/kernels/small tiny
            cp "$(dirname {kernel})"/{{vmlinux,bzImage,*config*}} home/kernels/small
            save() {{
              calve run -d --name parent --rootfs "$2" --mem "$3"
              calve snapshot parent -o "$1"
              calve rm parent
            }}
            save base.snap {plain} 128M
            save rich.snap {rich} 384M
            cp /bin/busybox tiny
            printf '%s\\n' 'FROM scratch' 'COPY busybox /bin/' \\
              'RUN ["/bin/busybox", "--install", "-s", "/bin"]' >tiny/Dockerfile
            calve build -q --mem 128M --cpus 1 -t tiny tiny""")

    def start_server(self) -> dict[str, str]:
        """Returns the variables that it prints."""
        script = f"""echo $$
            exec calve serve --listen {self.address}:{self.api_port} --url {self.url} \\
              {"--behind-proxy" if self.address == LAB_ADDRESS else ""} \\
              --template base=base.snap --template code-interpreter-v1=rich.snap --pool 1 \\
              --base-image tiny --max-memory 100G --min-free-disk 1M 2>>log"""
        with remote.connect(self.shell_port, self.prepared(script)) as connection:
            lines = connection.makefile()
            self.server_pid = int(lines.readline())
            exports = [lines.readline().strip().removeprefix("export ") for _ in range(3)]
        assert all(exports), self.sh("cat log")
        return {name: value for name, _, value in (line.partition("=") for line in exports)}

    def kill_server(self) -> None:
        pid, self.server_pid = self.server_pid, None
        if pid:
            self.sh(f"kill -KILL {pid}; flock home/server true")

    def restart_server(self) -> None:
        self.kill_server()
        self.start_server()

    def server_peak_mib(self) -> float:
        return int(self.sh(f"grep VmHWM /proc/{self.server_pid}/status").split()[1]) / 1024


@contextlib.contextmanager
def started() -> Iterator[Host]:
    os.environ["CALVE_TEST_SECRET"] = secrets.token_hex(16)
    shell_port = free_port()
    api_port = next(port for port in iter(free_port, None) if port != shell_port)
    has_standard_kvm = Path("/dev/kvm").exists() and not Path("/sys/module/kvm_pvm").exists()
    address = "127.0.0.1" if has_standard_kvm else LAB_ADDRESS
    listen = ["/usr/bin/python3", "-I", str(HERE / "remote.py"), "listen", address, str(shell_port)]
    if not has_standard_kvm:
        secret = f"CALVE_TEST_SECRET={os.environ['CALVE_TEST_SECRET']}"
        wrapper = [str(REPOSITORY / "tools/lab/kvm-lab"), "env", secret]
    else:
        wrapper = ["sudo", "--preserve-env=CALVE_TEST_SECRET"] if os.geteuid() else []
    lab = {"LAB_PORTS": f"{shell_port} {api_port}", "LAB_TIMEOUT": "0" if IS_THOROUGH else "3000"}
    with subprocess.Popen(
        wrapper + listen,
        # The lab has its own /tmp, and sees this directory even if it is in the host's.
        cwd=REPOSITORY,
        env=os.environ | lab,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as listener:
        assert any("listening" in line for line in listener.stdout or [])
        host = Host(shell_port, api_port, address)
        try:
            host.directory = host.sh("mktemp -d")
            try:
                host.make_templates()
                yield host
            finally:
                host.kill_server()
                host.sh(f"calve rm --all --wait; rm -rf {host.directory}")
        finally:
            remote.connect(shell_port, None).close()
            listener.communicate(timeout=TIMEOUT)
