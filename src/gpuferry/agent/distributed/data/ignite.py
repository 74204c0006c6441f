"""Asking this machine's Ignite node where a cache's partitions are."""

from __future__ import annotations

import os
import pwd
import socket
from contextlib import ExitStack, suppress
from typing import Mapping

from gpuferry.agent.distributed import network
from gpuferry.agent.distributed.data import ignite_protocol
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
from gpuferry.core.system.agent_command import RUNTIME_FOLDER
from gpuferry.core.system.errors import FerryError
from gpuferry.core.system.hostname import host_name
from gpuferry.core.system.records import Json

# The workers make the same check, and the agent does not import from `runtime`.
_PORTS = f"{RUNTIME_FOLDER}/library/_ferry_ports.py"
_PATIENCE_S = 10
_FIRST_PERSONAL_UID = 1000  # below it are root and the accounts of services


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
            return _ask(ignite_protocol.Client(sock, login), cache, access)
    except ignite_protocol.NotAuthenticated as refusal:
        hint = f"--secret {USER} --secret {PASSWORD}, with a login that it knows"
        raise FerryError(f"{where} refused the login: {refusal}", hint) from None
    except ignite_protocol.Refused as refusal:
        raise FerryError(f"{where} says: {refusal}") from None
    except (ignite_protocol.Garbled, OSError) as error:
        tls = f"a {CERT_FILE} that it trusts" if files else f"--env {CA_FILE}=PATH if it uses TLS"
        raise FerryError(
            f"port {cache.port} of {host_name()} does not answer as Ignite does"
            + (f" ({error})" if str(error) else ""),
            f"{tls}, or ignite:{cache.name}:PORT with its port for thin clients",
        ) from None


def _trusted_owners(sock: socket.socket, port: int, named: str) -> list[int]:
    """Return the uids behind the port, or refuse: any user of the host can listen on it."""
    import runpy

    owners = runpy.run_path(_PORTS)["owners"]
    with_tls = f"--env {CA_FILE}=PATH, for TLS"
    try:
        uids = sorted(owners(port, sock.getsockname()[1]))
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


def _ask(client: ignite_protocol.Client, cache: Cache, access: Json) -> View:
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
