"""A worker's rows of an Ignite cache, read from the node on its own machine."""

import decimal
import json
import os
import uuid
from contextlib import closing, contextmanager

from . import shards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Generator, Iterator, Sequence

_PAGE_ROWS = 1024
_PATIENCE_S = 60.0
_DTYPES = {bool: "bool", int: "int64", float: "float64", str: "string", bytes: "string"}


def dataset(*, fields: "Sequence[str] | None" = None) -> "Any":
    """This worker's rows, as a `tf.data.Dataset` of `(key, value)`.

    A binary object or a table's row becomes a dictionary: of all its fields, or of `fields`.
    """
    if "FERRY_IGNITE" not in os.environ:
        raise RuntimeError("this is no worker of a job started with `--shards ignite:CACHE`")
    if isinstance(fields, str):
        raise TypeError("fields is a list of names, such as [{!r}]".format(fields))
    import tensorflow as tf

    partitions = shards()
    # A worker whose partitions are empty needs the types too, so any node may give that row.
    first = _first_row(partitions, fields) or _first_row([None], fields)
    if not first:
        raise RuntimeError("the cache {} is empty".format(_source()["name"]))
    rows = tf.data.Dataset.from_generator(
        lambda: _rows(partitions, fields),
        output_signature=(_spec(first[0], "the key"), _spec(first[1], "the value")),
    )
    options = tf.data.Options()  # or a strategy would divide this share again
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return rows.with_options(options)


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
    # With more addresses, or aware of partitions, it would send a scan to any node.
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
    with client.connect(source["address"], source["port"]):
        yield client.get_cache(source["name"])


def _rows(
    partitions: "Sequence[int | None]", fields: "Sequence[str] | None", page_rows: int = _PAGE_ROWS
) -> "Generator[tuple[Any, Any], None, None]":
    """None stands for the whole cache. A partition that has left this node is an error."""
    with _cache() as cache:
        for partition in partitions:
            where = {} if partition is None else {"partitions": partition, "local": True}
            with cache.scan(page_size=page_rows, **where) as cursor:
                for key, value in cursor:
                    try:
                        yield _plain(key, "the key"), _plain(value, "the value", fields)
                    except ValueError as error:
                        raise ValueError("in the row {!r}, {}".format(key, error)) from None


def _first_row(
    partitions: "Sequence[int | None]", fields: "Sequence[str] | None"
) -> "tuple[Any, Any] | None":
    with closing(_rows(partitions, fields, page_rows=1)) as rows:
        return next(rows, None)


def _plain(value: "Any", name: str, fields: "Sequence[str] | None" = None) -> "Any":
    """As numbers, strings, and lists and dictionaries of them."""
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
        raise ValueError("{} is {}, which no tensor can hold; see `fields`".format(name, what))
    return value


def _spec(value: "Any", name: str) -> "Any":
    import tensorflow as tf

    if isinstance(value, dict):
        return {field: _spec(inner, field) for field, inner in value.items()}
    if not isinstance(value, list):
        return tf.TensorSpec([], _DTYPES[type(value)])
    # An empty array does not tell its type, and float64 takes numbers of both kinds.
    return tf.TensorSpec([None], _DTYPES[type(value[0])] if value else "float64")
