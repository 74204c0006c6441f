"""Asks this machine's Ignite node where a cache's partitions are."""

from __future__ import annotations

import io
import os
import pwd
import socket
import struct
from contextlib import ExitStack, suppress
from typing import Any, Mapping, NamedTuple, Sequence

from gpuferry.agent.distributed import network
from gpuferry.core.model.ignite import (
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    OWNER,
    PASSWORD,
    TLS_FILES,
    USER,
    Cache,
    View,
)
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.records import Json
from gpuferry.core.system.this_agent import host_name
from gpuferry.runtime.services import tcp_table

_PATIENCE_S = 10
_FIRST_PERSONAL_UID = 1000  # below it are root and the accounts of services

_HANDSHAKE, _VERSION, _THIN_CLIENT = 1, (1, 7, 0), 2  # spoken since Ignite 2.9
_SIZE, _PARTITIONS, _ENDPOINTS = 1020, 1101, 5102
_STRING, _BYTES, _NULL = 9, 12, 101  # type codes
_FAILED, _TOPOLOGY_CHANGED = 1, 2  # flags of a reply
_NOT_AUTHENTICATED = 2000
_LONGEST_REPLY = 16 << 20


def look(cache: Cache, settings: Mapping[str, str]) -> View | None:
    """Return the node's view, or None if none listens. `settings` are variables and secrets."""
    if not (sock := _connect(cache.port)):
        return None
    where, files = f"Ignite on {host_name()}", _tls_files(settings)
    try:
        with ExitStack() as stack:
            address = stack.enter_context(sock).getpeername()[0]
            access: Json = {"address": address, "tls_files": files}
            if files:
                sock = stack.enter_context(_secured(sock, files))
            elif settings.get(PASSWORD):
                access["owners"] = _trusted_owners(sock, cache.port, settings.get(OWNER, ""))
            login = [settings[name] for name in (USER, PASSWORD) if settings.get(name)]
            return _ask(Client(sock, login), cache, access)
    except _NotAuthenticated as refusal:
        hint = f"--secret {USER} --secret {PASSWORD}, with a login that it knows"
        raise FerryError(f"{where} refused the login: {refusal}", hint) from None
    except Refused as refusal:
        raise FerryError(f"{where} says: {refusal}") from None
    except (Garbled, OSError) as error:
        tls = f"a {CERT_FILE} that it trusts" if files else f"--env {CA_FILE}=PATH if it uses TLS"
        raise FerryError(
            f"port {cache.port} of {host_name()} does not answer as Ignite does"
            + (f" ({error})" if str(error) else ""),
            f"{tls}, or ignite:{cache.name}:PORT with its port for thin clients",
        ) from None


def _trusted_owners(sock: socket.socket, port: int, named: str) -> list[int]:
    """Return the uids behind the port, or refuse: any user of the host can listen on it."""
    with_tls = f"--env {CA_FILE}=PATH, for TLS"
    try:
        uids = sorted(tcp_table.owners(port, sock.getsockname()[1]))
    except OSError:
        raise FerryError(
            f"{host_name()} does not tell who listens on port {port}, so {PASSWORD} was not sent",
            with_tls,
        ) from None
    for uid in uids:
        name = str(uid)
        with suppress(KeyError):
            name = pwd.getpwuid(uid).pw_name
        is_named = not {name, str(uid)}.isdisjoint(named.split(","))
        if uid >= _FIRST_PERSONAL_UID and uid != os.geteuid() and not is_named:
            raise FerryError(
                f"port {port} of {host_name()} belongs to the user {name}, "
                f"so {PASSWORD} was not sent",
                f"--env {OWNER}={name} if that user runs Ignite; or {with_tls}",
            )
    return uids


def _tls_files(settings: Mapping[str, str]) -> dict[str, str]:
    """Return the absolute path that each TLS variable names. Relative ones start in the home."""
    return {
        name: os.path.join(os.path.expanduser("~"), os.path.expanduser(settings[name]))
        for name in TLS_FILES
        if settings.get(name)
    }


def _connect(port: int) -> socket.socket | None:
    """Try each of the machine's addresses, since Ignite may be bound to only one."""
    for address in dict.fromkeys([network.LOOPBACK, *network.interfaces({}, only_loopback=False)]):
        try:
            return socket.create_connection((address, port), _PATIENCE_S)
        except OSError:
            continue
    return None


def _secured(sock: socket.socket, files: Mapping[str, str]) -> socket.socket:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # no certificate is made out to the loopback address
    loading = files[CA_FILE]
    try:
        context.load_verify_locations(loading)
        if CERT_FILE in files:
            loading = " and ".join(files[name] for name in (CERT_FILE, KEY_FILE) if name in files)
            context.load_cert_chain(files[CERT_FILE], files.get(KEY_FILE), password="")
    except OSError as error:
        raise FerryError(
            f"cannot load {loading} on {host_name()}: {error.strerror}",
            "PEM files that are on every host, the key without a passphrase",
        ) from None
    try:
        return context.wrap_socket(sock)
    except ssl.SSLCertVerificationError as error:
        raise FerryError(
            f"the certificate of Ignite on {host_name()} is not trusted: {error.verify_message}",
            f"{CA_FILE} with the certificate that signed it",
        ) from None
    except OSError as error:
        raise FerryError(
            f"Ignite on {host_name()} did not agree on TLS ({error})",
            f"a {CERT_FILE} that it trusts, or no {CA_FILE} if it does not use TLS",
        ) from None


def _ask(client: Client, cache: Cache, access: Json) -> View:
    placement = client.placement(cache.name)
    if not placement:
        raise FerryError(
            f"Ignite on {host_name()} has no cache {cache.name}",
            "its exact name; that of a table is like SQL_PUBLIC_TABLE",
        )
    if placement.primaries is None:
        raise FerryError(
            f"Ignite does not tell where the partitions of {cache.name} are",
            "a PARTITIONED cache with the default affinity function and no node filter",
        )
    access, rows = {**access, **cache._asdict(), "node": client.node}, client.rows(cache.name)
    return View(
        client.node, access, placement.topology, placement.primaries, client.addresses(), rows
    )


class Refused(Exception):
    """Ignite refused a request. The message is its own."""


class _NotAuthenticated(Refused):
    pass


class Garbled(Exception):
    """The program on the port does not speak Ignite's protocol."""


class Placement(NamedTuple):
    topology: Sequence[int]
    primaries: dict[str, list[int]] | None  # by node; None if Ignite does not report them


class Client:
    """Makes the three requests of Ignite's thin-client protocol that planning needs.

    pyignite cannot be used, since these requests come before the job has an environment.
    """

    def __init__(self, sock: socket.socket, login: Sequence[str]) -> None:
        """Shake hands. `login` is a user and a password, or empty."""
        self._sock = sock
        no_features = struct.pack("<Bi", _BYTES, 0)
        greeting = struct.pack("<B3hB", _HANDSHAKE, *_VERSION, _THIN_CLIENT) + no_features
        reply = self._exchange(greeting + b"".join(map(_string, login)))
        if not reply.take("?"):
            reply.take("3h")
            message = reply.string()
            raise (_NotAuthenticated if reply.take("i") == _NOT_AUTHENTICATED else Refused)(message)
        reply.take(f"{reply.take('xi')}x")
        self.node = reply.uuid(is_tagged=True)

    def placement(self, cache: str) -> Placement | None:
        """Return which node has each partition, or None if there is no such cache."""
        reply = self._request(_PARTITIONS, struct.pack("<iI", 1, _cache_id(cache)))
        topology = reply.take("qi")
        if not reply.take("i"):  # groups of caches that are placed alike
            return None
        if not reply.take("?"):
            return Placement(topology, None)
        for _ in range(reply.take("i")):  # each cache's id, and its affinity keys
            reply.take(f"{8 * reply.take('4xi')}x")
        primaries = {}
        for _ in range(reply.take("i")):
            node = reply.uuid(is_tagged=True)
            primaries[node] = sorted(reply.take("i") for _ in range(reply.take("i")))
        return Placement(topology, primaries)

    def addresses(self) -> dict[str, list[str]]:
        """Return the `HOST:PORT` addresses of every server node."""
        reply = self._request(_ENDPOINTS, struct.pack("<qq", -1, -1))
        found = {}
        for _ in range(reply.take("8xi")):
            node, port = reply.uuid(is_tagged=False), reply.take("i")
            found[node] = [f"{reply.string()}:{port}" for _ in range(reply.take("i"))]
        return found

    def rows(self, cache: str) -> int:
        return int(self._request(_SIZE, struct.pack("<IBi", _cache_id(cache), 0, 0)).take("q"))

    def _request(self, operation: int, body: bytes) -> _Reply:
        reply = self._exchange(struct.pack("<hq", operation, 0) + body)
        flags = reply.take("8xh")
        if flags & _TOPOLOGY_CHANGED:
            reply.take("qi")
        if flags & _FAILED:
            reply.take("i")
            raise Refused(reply.string())
        return reply

    def _exchange(self, message: bytes) -> _Reply:
        self._sock.sendall(struct.pack("<i", len(message)) + message)
        with self._sock.makefile("rb") as stream:
            size = _Reply(stream.read(4)).take("i")
            if not 0 < size <= _LONGEST_REPLY:
                raise Garbled
            return _Reply(stream.read(size))


class _Reply:
    def __init__(self, data: bytes) -> None:
        self._data = io.BytesIO(data)

    def take(self, layout: str) -> Any:
        """Read a `struct` layout, and return its one value or a tuple of them."""
        try:
            values = struct.unpack(f"<{layout}", self._data.read(struct.calcsize(f"<{layout}")))
        except struct.error:
            raise Garbled from None
        return values[0] if len(values) == 1 else values

    def string(self) -> str:
        if self.take("B") == _NULL:
            return ""
        return str(self.take(f"{self.take('i')}s"), errors="replace")

    def uuid(self, *, is_tagged: bool) -> str:
        return "{:016x}{:016x}".format(*self.take("xQQ" if is_tagged else "QQ"))


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Bi", _STRING, len(data)) + data


def _cache_id(name: str) -> int:
    """Return Java's hash of the name, with 1 in place of 0."""
    value = 0
    for (unit,) in struct.iter_unpack("<H", name.encode("utf-16-le")):
        value = (31 * value + unit) & 0xFFFFFFFF
    return value or 1
