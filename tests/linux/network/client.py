"""Runs in a guest. It evaluates each line of input, and prints the result or the error's type."""

import http.client
import io
import os
import socket
import ssl
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.request
import zipfile

# Long enough for the lab, so that a denial which does not fail at once is told from one that does.
socket.setdefaulttimeout(60)
TLS = ssl.create_default_context(cafile="/srv/ca.pem")
kept: list[socket.socket] = []


def get(url: str, body: bytes | None = None) -> str:
    """The address of the server that answered."""
    with urllib.request.urlopen(url, body, context=TLS) as response:
        text: bytes = response.read()
    assert text.endswith(body or b"")
    return text.decode().split()[0]


def get_each(host: str, *names: str) -> str:
    """Asks for each name on one connection."""
    connection, answers = http.client.HTTPConnection(host), []
    for name in names:
        connection.request("GET", "/", headers={"Host": name})
        response = connection.getresponse()
        first_word = response.read().decode().split()[0]
        answers.append(first_word if response.status == 200 else str(response.status))
    return " ".join(answers)


def send(host: str, port: int, data: bytes) -> str:
    """The first line of the reply."""
    with socket.create_connection((host, port)) as stream:
        stream.sendall(data)
        return stream.makefile().readline().strip()


def websocket(host: str) -> str:
    with socket.create_connection((host, 80)) as stream, stream.makefile() as lines:
        fields = f"Host: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        stream.sendall(f"GET / HTTP/1.1\r\n{fields}\r\n".encode())
        while lines.readline().strip():
            pass
        stream.sendall(b"echoed\n")
        return lines.readline().strip()


def tls(address: str, name: str | None, port: int = 443, record_len: int = 16384) -> str:
    """Sends the ClientHello in records of this size, each in two segments."""
    context = TLS if name else ssl._create_unverified_context()
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = context.wrap_bio(incoming, outgoing, server_hostname=name)
    with socket.create_connection((address, port)) as stream:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            session.do_handshake()
        except ssl.SSLWantReadError:
            hello = outgoing.read()[5:]
        for start in range(0, len(hello), record_len):
            part = hello[start : start + record_len]
            stream.sendall(b"\x16\x03\x01")
            time.sleep(0.01)
            stream.sendall(struct.pack(">H", len(part)) + part)
        while True:
            incoming.write(stream.recv(65536) or b"\0" * 5)
            try:
                if session.version() is None:
                    session.do_handshake()
                    session.write(b"GET / HTTP/1.1\r\n\r\n")
                return session.read().split(b"\r\n\r\n")[1].decode().split()[0]
            except ssl.SSLWantReadError:
                stream.sendall(outgoing.read())


def udp(host: str, port: int, data: bytes = b"echoed") -> bytes:
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.connect((host, port))
        datagrams.send(data)
        return datagrams.recv(4096)


def quic(host: str) -> int:
    """Sends what has the header and the size of a QUIC Initial."""
    return len(udp(host, 443, b"\xc0\0\0\0\x01".ljust(1200, b"\0")))


def dns(name: str, server: str = "", kind: int = 1, tcp: bool = False) -> str:
    """The reply's code and number of answers. By default the server is the gateway."""
    with open("/etc/resolv.conf") as config:
        server = server or config.read().split()[1]
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = struct.pack(">6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack(">xHH", kind, 1)
    if tcp:
        with socket.create_connection((server, 53)) as stream, stream.makefile("rb") as replies:
            stream.sendall(struct.pack(">H", len(query)) + query)
            reply = replies.read(int.from_bytes(replies.read(2), "big"))
    else:
        reply = udp(server, 53, query)
    return "truncated" if reply[2] & 2 else f"code {reply[3] & 15}, {reply[7]} answers"


def forged(host: str) -> bytes:
    """Sends a SYN and a datagram from another address, and then a true datagram after them."""
    sh("ip address add 93.184.215.77/32 dev eth0")
    for kind, port in (socket.SOCK_STREAM, 22), (socket.SOCK_DGRAM, 443):
        with socket.socket(type=kind) as sender:
            sender.setblocking(False)
            sender.bind(("93.184.215.77", 0))
            if sender.connect_ex((host, port)) == 0:
                sender.send(b"forged")
    sh("ip address del 93.184.215.77/32 dev eth0")
    return udp(host, 123)


def keep(host: str) -> str:
    kept.append(socket.create_connection((host, 22)))
    return kept[-1].recv(100).decode().strip()


def echo_on_kept(index: int) -> bytes:
    kept[index].sendall(b"echoed")
    return kept[index].recv(100)


def sh(script: str) -> str:
    done = subprocess.run(script, shell=True, capture_output=True, text=True)
    return done.stdout.partition("\n")[0] if done.returncode == 0 else f"status {done.returncode}"


def curl(arguments: str) -> str:
    """The host's curl, on its own libraries."""
    libraries = "/host/lib/x86_64-linux-gnu"
    program = f"{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} /host/bin/curl"
    return sh(f"{program} --silent --fail --location --cacert /srv/ca.pem {arguments}")


def wheel() -> str:
    """An empty package in hexadecimal."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        archive.writestr("demo-1.dist-info/METADATA", "Name: demo\nVersion: 1\n")
    return content.getvalue().hex()


def pip(*indexes: str) -> list[str]:
    """Has the copy of pip beside this file download that package."""
    main = __import__("pip._internal.cli.main", fromlist=["main"]).main
    flags = "-qqq --isolated --no-cache-dir --disable-pip-version-check --retries 0 --timeout 60"
    urls = [f"--extra-index-url={url}" for url in indexes[1:]] + [f"--index-url={indexes[0]}"]
    main(["download", *flags.split(), "--cert=/srv/ca.pem", "--dest=/srv/got", *urls, "demo"])
    return os.listdir("/srv/got")


for line in sys.stdin:
    try:
        result = eval(line)
    except urllib.error.HTTPError as error:
        result = error.code
    except Exception as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        result = cause.reason if isinstance(cause, ssl.SSLError) else type(cause).__name__
    print(result, flush=True)
