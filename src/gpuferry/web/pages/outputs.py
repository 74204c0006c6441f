"""Serves a job's output files. Each is a picture, plain text or a download, and none can run."""

import codecs
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route
from starlette.types import Send

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree
from gpuferry.core.rpc.download import OutputReport, OutputRequest
from gpuferry.core.system.errors import FerryError, NoSuchJob
from gpuferry.jobs.reporter import ConsoleReporter
from gpuferry.link.client import AgentClient
from gpuferry.web import responses, routing

_PICTURES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}
_SANDBOX = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ROWS_PER_PAGE, _MOST_PREVIEWS, _PREVIEW_BYTES = 200, 12, 5 * 10**6
_MOST_LINKS_FOLLOWED = 8


class Row(NamedTuple):
    """A file, folder or link in the folder that is shown."""

    name: str
    query: str | None  # the URL query that opens the row; None for a link out of the outputs
    size: int = 0
    file_count: int | None = None  # of a folder
    link: str | None = None


def listing(request: Request) -> Response:
    job, folder = responses.job_of(request), _path_in_query(request, b"folder")
    found = responses.agent_of(request, job).outputs(job.id).entries
    prefix = f"{folder}/" if folder else ""
    inside = {path[len(prefix) :]: e for path, e in found.items() if path.startswith(prefix)}
    rows, page = _rows(found, prefix, inside), responses.page_number(request)
    pictures = [
        Row(path, _query_for_file(prefix + path, found))
        for path, entry in sorted(inside.items(), key=lambda item: (item[0].count("/"), item[0]))
        if entry.kind == tree.FILE and _suffix(path) in _PICTURES and entry.size <= _PREVIEW_BYTES
    ]
    first, trail = (page - 1) * _ROWS_PER_PAGE, [*tree.parents(folder), folder] if folder else []
    return responses.html(
        request,
        "outputs.html",
        job=job,
        trail=[Row(os.path.basename(path), f"folder={_quoted(path)}") for path in sorted(trail)],
        rows=rows[first : first + _ROWS_PER_PAGE],
        pictures=pictures[:_MOST_PREVIEWS],
        here=f"?folder={_quoted(folder)}",
        first=first,
        page=page,
        total=len(rows),
    )


def _rows(found: Tree, prefix: str, inside: Tree) -> list[Row]:
    """Return what is directly in a folder, its folders first."""
    sizes: dict[str, list[int]] = {}
    rows = []
    for path, entry in sorted(inside.items(), key=lambda item: _in_natural_order(item[0])):
        name, is_deeper, _ = path.partition("/")
        if is_deeper or entry.kind == tree.FOLDER:
            sizes.setdefault(name, []).extend([entry.size] if entry.kind == tree.FILE else [])
        elif entry.kind == tree.FILE:
            rows.append(Row(name, _query_for_file(prefix + name, found), entry.size))
        elif entry.kind == tree.LINK:
            rows.append(_row_of_link(found, prefix + name))
    folders = (
        Row(name, f"folder={_quoted(prefix + name)}", sum(of_files), len(of_files))
        for name, of_files in sizes.items()
    )
    return [*folders, *rows]


def _in_natural_order(path: str) -> list[str | int]:
    """Return a key by which `e2.pt` comes before `e10.pt`."""
    return [int(piece) if n % 2 else piece for n, piece in enumerate(re.split(r"([0-9]+)", path))]


def _row_of_link(found: Tree, path: str) -> Row:
    row = Row(os.path.basename(path), None, link=found[path].content)
    for _ in range(_MOST_LINKS_FOLLOWED):
        path = os.path.normpath(os.path.join(os.path.dirname(path), found[path].content))
        if not (entry := found.get(path)):
            break
        if entry.kind == tree.FILE:
            return row._replace(query=_query_for_file(path, found), size=entry.size)
        if entry.kind != tree.LINK:
            return row._replace(query=f"folder={_quoted(path)}", file_count=0)
    return row


def _query_for_file(path: str, found: Tree) -> str:
    """Return the query for a file. Its mtime makes the browser reload a changed picture."""
    return f"path={_quoted(path)}&v={found[path].mtime_ns}"


def file(request: Request) -> Response:
    job, path = responses.job_of(request), _path_in_query(request, b"path")
    chunks = _content(responses.agent_of(request, job), job.id, tree.check_path(path))
    first = next(chunks, b"")  # read before the response begins, since the host may refuse
    kind = _PICTURES.get(_suffix(path), "text/plain" if _is_text(first) else None)
    name = _quoted(os.path.basename(path))
    headers = {
        "Content-Security-Policy": _SANDBOX,
        "Content-Disposition": f"{'inline' if kind else 'attachment'}; filename*=UTF-8''{name}",
    }
    return _Download(chain([first], chunks), 200, headers, kind or "application/octet-stream")


class _Download(StreamingResponse):
    """Leaves the response unfinished if the host breaks off, so the browser shows a failure."""

    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except FerryError as error:
            ConsoleReporter().warn(f"a download broke off: {error.message}")


def _content(agent: AgentClient, job_id: str, path: str) -> Iterator[bytes]:
    with agent.open_download(job_id, [OutputRequest(path)]) as channel:
        for item in channel:
            if isinstance(item, bytes):
                yield item
            elif "pack" in item and (problem := OutputReport._make(item["pack"][0]).problem):
                raise NoSuchJob(f"cannot read {path}: {problem}")


def _is_text(beginning: bytes) -> bool:
    try:
        return (
            bool(codecs.getincrementaldecoder("utf-8")().decode(beginning)) and 0 not in beginning
        )
    except UnicodeDecodeError:
        return False


def _path_in_query(request: Request, name: bytes) -> str:
    """Return a parameter as a file's name, which need not be UTF-8."""
    pairs = (pair.partition(b"=") for pair in request.scope["query_string"].split(b"&"))
    return os.fsdecode(unquote_to_bytes(next((v for key, _, v in pairs if key == name), b"")))


def _quoted(path: str) -> str:
    return quote(os.fsencode(path), safe="")


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


ROUTES: list[BaseRoute] = [
    routing.view("/jobs/{job}/outputs", listing),
    Route("/jobs/{job}/file", file),
]
