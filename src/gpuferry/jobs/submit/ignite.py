"""Checks a job's Ignite login, and finds the hosts that hold its cache, before it is sent."""

from collections.abc import Mapping

from gpuferry.backends.base import Backend
from gpuferry.core.model import ignite
from gpuferry.core.model.ignite import (
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    OWNER,
    PASSWORD,
    TLS_FILES,
    USER,
    Cache,
    Census,
    View,
)
from gpuferry.core.system import records
from gpuferry.core.system.errors import UsageError
from gpuferry.core.system.threads import side_by_side
from gpuferry.plan.options import Options
from gpuferry.plan.spec import read_secrets

_COMPANIONS = {USER: PASSWORD, PASSWORD: USER, CERT_FILE: CA_FILE, KEY_FILE: CERT_FILE}


def settings_of(options: Options) -> dict[str, str]:
    """Return the variables and secrets that say how to connect."""
    if PASSWORD in options.env:
        raise UsageError(
            f"--env would keep {PASSWORD} in the job's record", f"--secret {PASSWORD} in its place"
        )
    given = {**options.env, **read_secrets(options)}
    names = (USER, PASSWORD, OWNER, *TLS_FILES)
    settings = {name: given[name] for name in names if given.get(name)}
    for name, companion in _COMPANIONS.items():
        if name in settings and companion not in settings:
            way = f"--env {companion}=PATH" if companion in TLS_FILES else f"--secret {companion}"
            raise UsageError(f"{name} is of no use without {companion}", way)
    for name in (USER, PASSWORD):
        if not settings.get(name, "").isascii():
            raise UsageError(f"pyignite cannot send an {name} with characters outside ASCII")
    return settings


def holders(cache: Cache, hosts: Mapping[str, tuple[Backend, Options]]) -> tuple[list[str], Census]:
    """Return the addresses of the hosts with partitions, and the cache's census.

    The coordinator asks again when the job starts, and its answer overrides this one.
    """

    def look(address: str) -> View | None:
        backend, options = hosts[address]
        view = backend.agent.host.ignite_view(cache._asdict(), settings_of(options))
        return records.from_json(View, view) if view else None

    views = list(zip(hosts, side_by_side(look, hosts), strict=True))
    addresses = [views[place][0] for place in ignite.readers(cache, views)]
    return addresses, next(ignite.census_of(view) for _, view in views if view)
