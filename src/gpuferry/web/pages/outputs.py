"""Serves a job's output files. Each is a picture, plain text or a download, and none can run."""

import os
from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote, unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import BaseRoute, Route

from gpuferry.core.model import tree
from gpuferry.core.rpc.download import OutputReport, OutputRequest
from gpuferry.core.system.errors import NoSuchJob
from gpuferry.link.client import AgentClient
from gpuferry.web import responses

_PICTURES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}
_TEXTS = (".txt", ".log", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".md", ".html", ".py")
_SANDBOX = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_LISTED, _MOST_PREVIEWS, _PREVIEW_BYTES = 200, 12, 5 * 10**6


def listing(request: Request) -> Response:
    job = responses.job_of(request)
    found = tree.from_json(responses.agent_of(request, job).outputs(job.id)["entries"])
    rows = [
        {
            "path": path,
            "size": entry.size,
            # With its time, so that a picture is loaded again when it has changed.
            "address": f"{quote(os.fsencode(path), safe='')}&v={entry.mtime_ns}",
            "is_picture": _suffix(path) in _PICTURES and entry.size <= _PREVIEW_BYTES,
        }
        for path, entry in sorted(found.items(), key=lambda item: (item[0].count("/"), item[0]))
        if entry.kind == tree.FILE
    ]
    pictures = [row for row in rows if row["is_picture"]][:_MOST_PREVIEWS]
    context = {"rows": rows[:_MOST_LISTED], "total": len(rows), "pictures": pictures}
    return responses.html(request, "outputs.html", job=job, **context)


def file(request: Request) -> Response:
    job, asked = responses.job_of(request), request.scope["query_string"].partition(b"&")[0]
    path = os.fsdecode(unquote_to_bytes(asked.removeprefix(b"path=")))
    chunks = _content(responses.agent_of(request, job), job.id, tree.check_path(path))
    first = next(chunks, b"")  # before the answer begins, since it may be a refusal
    kind = _PICTURES.get(_suffix(path), "text/plain" if _suffix(path) in _TEXTS else None)
    name = quote(os.fsencode(os.path.basename(path)), safe="")
    headers = {
        "Content-Security-Policy": _SANDBOX,
        "Content-Disposition": f"{'inline' if kind else 'attachment'}; filename*=UTF-8''{name}",
    }
    return StreamingResponse(
        chain([first], chunks), 200, headers, kind or "application/octet-stream"
    )


def _content(agent: AgentClient, job_id: str, path: str) -> Iterator[bytes]:
    with agent.open_download(job_id, [OutputRequest(path)]) as channel:
        for item in channel:
            if isinstance(item, bytes):
                yield item
            elif "pack" in item and (problem := OutputReport._make(item["pack"][0]).problem):
                raise NoSuchJob(f"cannot read {path}: {problem}")


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


ROUTES: list[BaseRoute] = [Route("/jobs/{job}/outputs", listing), Route("/jobs/{job}/file", file)]
