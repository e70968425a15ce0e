"""Uses each feature of the guest's kernel that browsers and container engines need."""

import ctypes
import fcntl
import os
import re
import resource
import socket
import struct
import subprocess
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)


def sh(line: str) -> str:
    return subprocess.check_output(["sh", "-ec", line], text=True)


errors = [line for line in sh("dmesg -r").splitlines() if re.match(r"<[0-3]>|.*error -\d", line)]
assert not errors, errors

socket.create_server(("::1", 0), family=socket.AF_INET6).close()
assert sh("unshare -Urpfmniu sh -c 'echo $$'") == "1\n"

sh("ip link add bridge0 type bridge; ip link add type veth; ip link set veth0 master bridge0")
NETLINK_NETFILTER = 12
socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER).close()
assert Path("/proc/sys/net/netfilter/nf_conntrack_max").exists()
TUNSETIFF, LOOP_CTL_GET_FREE = 0x400454CA, 0x4C82
fcntl.ioctl(os.open("/dev/net/tun", os.O_RDWR), TUNSETIFF, struct.pack("16sH22x", b"tun0", 1))
assert fcntl.ioctl(os.open("/dev/loop-control", os.O_RDWR), LOOP_CTL_GET_FREE) == 0
os.close(os.open("/dev/fuse", os.O_RDWR))

IO_URING_SETUP = 425
ring = libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
assert ring >= 0, os.strerror(ctypes.get_errno())

entries = [(1, 6, -1), (2, 4, 7), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
for path in ["/acl", "/dev/shm/acl"]:
    Path(path).touch()
    os.setxattr(path, "system.posix_acl_access", acl)

resource.setrlimit(resource.RLIMIT_CORE, (-1, -1))
subprocess.run(["sh", "-c", "kill -SEGV $$"], cwd="/tmp", check=False)
assert Path("/tmp/core").read_bytes().startswith(b"\x7fELF")

sh("cd /sys/fs/cgroup; echo +memory +pids +cpu >cgroup.subtree_control; mkdir small")
sh("echo 8M >/sys/fs/cgroup/small/memory.max")
greedy = "echo 0 >/sys/fs/cgroup/small/cgroup.procs; exec dd if=/dev/zero bs=32M count=1"
assert subprocess.run(["sh", "-c", greedy], stdout=subprocess.DEVNULL, check=False).returncode == -9

PR_SET_SECCOMP, STRICT = 22, 1
if (child := os.fork()) == 0:
    libc.prctl(PR_SET_SECCOMP, STRICT)
    os.getppid()
    os._exit(0)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9

# Docker lets any user do these.
os.setuid(1000)
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP).close()
files = [os.open("/dev/null", os.O_RDONLY) for _ in range(1500)]
for device in ["/dev/fuse", "/dev/net/tun"]:
    os.close(os.open(device, os.O_RDWR))
print("all there")
