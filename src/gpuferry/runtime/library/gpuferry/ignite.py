"""Reads a worker's rows of an Ignite cache from the node on its own machine."""

import decimal
import json
import os
import uuid
from contextlib import closing, contextmanager
from functools import lru_cache

from . import shards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Generator, Iterator, Sequence

_PAGE_ROWS = 1024
_PATIENCE_S = 60.0
_LOCAL_RANKS = (("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"), ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
_DTYPES = {bool: "bool", int: "int64", float: "float64", str: "string", bytes: "string"}


def dataset(*, fields: "Sequence[str] | None" = None, keys: bool = True) -> "Any":
    """Return this worker's rows as a `tf.data.Dataset` of `(key, value)`, or of values alone.

    A binary object or a table's row becomes a dictionary: of all its fields, or of `fields`.
    """
    if "FERRY_IGNITE" not in os.environ:
        raise RuntimeError("this is no worker of a job started with `--shards ignite:CACHE`")
    if fields is not None and (isinstance(fields, str) or not fields):
        raise TypeError("fields is a list of at least one name, not {!r}".format(fields))
    import tensorflow as tf

    def elements(
        partitions: "Sequence[int | None]", like: "Any", page_rows: int = _PAGE_ROWS
    ) -> "Generator[Any, None, None]":
        for key, value in _scan(partitions, page_rows):
            try:
                plain = _plain(value, "the value", fields)
                element = (_plain(key, "the key"), plain) if keys else plain
                if like is not None and not _fits(element, like):
                    raise ValueError("the types are not those of the first row read")
            except ValueError as error:
                raise ValueError("in the row {!r}, {}".format(key, error)) from None
            yield element

    own = _own_partitions()
    # Read one row for its types: from any node, if this worker's partitions are empty.
    with closing(elements([*own, None], None, page_rows=1)) as samples:
        first = next(samples, None)
    if first is None:
        raise RuntimeError("the cache {} is empty".format(_source()["name"]))
    rows = tf.data.Dataset.from_generator(
        lambda: elements(own, first), output_signature=_spec(first)
    )
    options = tf.data.Options()  # turn off auto-sharding, or a strategy would divide the rows again
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return rows.with_options(options)


def _own_partitions() -> "list[int]":
    """Return this process's share of the worker's partitions, which Horovod and torchrun split."""
    for rank, size in _LOCAL_RANKS:
        if rank in os.environ and size in os.environ:
            return shards()[int(os.environ[rank]) :: int(os.environ[size])]
    return shards()


def _source() -> "Any":
    return json.loads(os.environ["FERRY_IGNITE"])


@contextmanager
def _cache() -> "Iterator[Any]":
    import ssl

    try:
        import pyignite
    except ImportError:
        raise ImportError("reading from Ignite needs `pip install pyignite`") from None

    source = _source()
    files = source["tls_files"]
    # With more addresses, or with partition_aware, the client could send a scan to any node.
    client = pyignite.Client(
        partition_aware=False,
        timeout=_PATIENCE_S,
        username=os.environ.get("IGNITE_USER") or None,
        password=os.environ.get("IGNITE_PASSWORD") or None,
        use_ssl=bool(files),
        ssl_version=ssl.PROTOCOL_TLS,
        ssl_cert_reqs=ssl.CERT_REQUIRED,
        ssl_ca_certfile=files.get("IGNITE_CA_FILE"),
        ssl_certfile=files.get("IGNITE_CERT_FILE"),
        ssl_keyfile=files.get("IGNITE_KEY_FILE"),
    )
    if "owners" in source:
        _guard_login(pyignite.connection.Connection)
    with client.connect(source["address"], source["port"]):
        yield client.get_cache(source["name"])


@lru_cache(maxsize=None)
def _guard_login(connection_class: "Any") -> None:
    """Check who has the port before each login. pyignite also reconnects by itself."""
    send, source = connection_class.send, _source()
    owners = __import__("_ferry_services.tcp_table").tcp_table.owners

    def send_to_trusted(self: "Any", *arguments: "Any", **keywords: "Any") -> "Any":
        is_login = keywords.get("reconnect") is False
        if is_login and (self.host, self.port) == (source["address"], source["port"]):
            strangers = owners(self.port, self._socket.getsockname()[1]) - {0, *source["owners"]}
            if strangers:
                raise RuntimeError(
                    "the user {} has taken Ignite's port {}, so the password was not sent".format(
                        min(strangers), self.port
                    )
                )
        return send(self, *arguments, **keywords)

    connection_class.send = send_to_trusted


def _scan(partitions: "Sequence[int | None]", page_rows: int) -> "Iterator[tuple[Any, Any]]":
    """Yield the partitions' rows; None is the whole cache. Ignite refuses a moved partition."""
    planned = uuid.UUID(_source()["node"])
    with _cache() as cache:
        for partition in partitions:
            if cache.client.random_node.uuid != planned:
                raise RuntimeError("this host's Ignite node has restarted, and may have lost rows")
            where = {} if partition is None else {"partitions": partition, "local": True}
            with cache.scan(page_size=page_rows, **where) as cursor:
                yield from cursor


def _plain(value: "Any", name: str, fields: "Sequence[str] | None" = None) -> "Any":
    """Convert an Ignite value to numbers, strings, and lists and dictionaries of them."""
    known = list(getattr(value, "schema", ()))
    for field in fields or ():
        if field not in known:
            others = "only " + ", ".join(known) if known else "nor any other"
            raise ValueError("{} has no field {}, {}".format(name, field, others))
    if known:
        return {field: _plain(getattr(value, field), field) for field in fields or known}
    if isinstance(value, list):
        return [_plain(item, name) for item in value]
    if isinstance(value, (uuid.UUID, decimal.Decimal)):
        return str(value) if isinstance(value, uuid.UUID) else float(value)
    if type(value) not in _DTYPES:
        what = "null" if value is None else repr(value)
        way_out = "fields=[...] leaves out the value's other fields, and keys=False the key"
        raise ValueError("{} is {}, which no tensor can hold; {}".format(name, what, way_out))
    return value


def _fits(value: "Any", like: "Any") -> bool:
    """Say whether the value has the types of `like`. TensorFlow would silently truncate a float."""
    if type(value) is not type(like):
        return type(value) is int and type(like) is float
    if isinstance(like, dict):
        return value.keys() == like.keys() and all(_fits(value[f], like[f]) for f in like)
    if isinstance(like, tuple):
        return all(map(_fits, value, like))
    if isinstance(like, list):  # the items of an Ignite array all have one type
        return not value or _fits(value[0], like[0] if like else 0.0)
    return True


def _spec(value: "Any") -> "Any":
    import tensorflow as tf

    if isinstance(value, dict):
        return {field: _spec(inner) for field, inner in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_spec, value))
    if not isinstance(value, list):
        return tf.TensorSpec([], _DTYPES[type(value)])
    # An empty array's type is unknown, and float64 accepts both integers and floats.
    return tf.TensorSpec([None], _DTYPES[type(value[0])] if value else "float64")
