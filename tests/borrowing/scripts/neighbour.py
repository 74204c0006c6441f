"""Another user of a test's network namespace. Tries each of its listeners, until a line comes."""

import json
import select
import socket
import sys
from pathlib import Path

HTTP_2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
CONNECT = b"CONNECT ferry-worker:1 HTTP/1.0\r\n\r\n"
answered, refusals = set(), set()


def tcp_listeners():
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = (line.split() for t in tables if t.exists() for line in t.read_text().splitlines())
    return {tuple(row[1].split(":")) for row in rows if row[3] == "0A"}


def knock(family, address):
    for greeting in (HTTP_2, CONNECT):
        with socket.socket(family) as door:
            door.settimeout(0.02)
            try:
                door.connect(address)
                door.sendall(greeting)
                reply = door.recv(100)
            except OSError as error:
                refusals.add(type(error).__name__)
                continue
        if b" 407 " in reply:
            refusals.add("407")
        elif reply and not reply.startswith(b"SSH"):
            answered.add(str(address))


known = tcp_listeners()  # sshd's
while not select.select([sys.stdin], [], [], 0.002)[0]:
    for _, port in tcp_listeners() - known:
        knock(socket.AF_INET, ("127.0.0.1", int(port, 16)))
for line in Path("/proc/net/unix").read_text().splitlines()[1:]:
    if len(row := line.split()) == 8 and "ferry" in row[7]:
        knock(socket.AF_UNIX, row[7].replace("@", "\0"))
wide = [place for place in tcp_listeners() if place[0] != "0100007F"]
print(json.dumps({"answered": [*answered], "refusals": [*refusals], "open_to_the_network": wide}))
