"""The trigger: a small pod that waits for a pipeline step's turn, and then releases its Jobs.

The Jobs are suspended until then, so they have no pods, and take neither GPUs nor quota. This is
the only pod that talks to the API server, and its account may change no other Job.
"""

from __future__ import annotations

import json
import os
import ssl
import sys
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

from gpuferry.agent.schedulers.kubernetes import sync_client, turns
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.root import Root
from gpuferry.core.model.kubernetes import SECRET_FOLDER, HolderAccess
from gpuferry.core.model.plan import NOTIFY_URL
from gpuferry.core.system import records
from gpuferry.core.system.errors import FerryError, LinkLost, NoSuchJob
from gpuferry.core.system.records import Json

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_REQUEST_S = 20
_PATIENCE_S = 30


def run(root: Root, bundle: str, job_id: str, release: str, job_names: list[str]) -> None:
    """Apply the patch `release` to the Jobs at the step's turn, or delete them if none comes.

    After a failure Kubernetes runs the trigger again, and a client shows its error message.
    """
    try:
        has_turn = _await_turn(root, bundle, job_id)
        for name in job_names:
            if has_turn:
                _ask_api_server("PATCH", name, "merge-patch+json", json.loads(release))
            else:  # deleting the Jobs also deletes the job's Secret and this pod
                _ask_api_server("DELETE", name, "json", {"propagationPolicy": "Background"})
    except (FerryError, OSError) as error:
        sys.exit(f"ferry: {error}")


def _await_turn(root: Root, bundle: str, job_id: str) -> bool:
    access, secrets = HolderAccess.mounted(), records.read(Path(SECRET_FOLDER, "secrets.json"))
    notify_url = secrets["values"].get(NOTIFY_URL) if secrets else None
    try:
        if access.holder:
            return sync_client.ask_holder_for_turn(job_id, access, bundle, notify_url)
        return turns.await_turn(Job.open(root, job_id), time.sleep, notify_url)
    except NoSuchJob:
        return False
    except LinkLost:
        if access.is_durable:
            raise
        return False  # the job's files were on the holder's scratch disk, and are gone


def _ask_api_server(method: str, job_name: str, media_type: str, body: Json) -> None:
    """Make a request about a Job until it succeeds, or the Job is gone."""
    namespace = (_ACCOUNT / "namespace").read_text()
    path = f"/apis/batch/v1/namespaces/{namespace}/jobs/{job_name}"
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    # Older clusters' CAs fail this check, which Python 3.13 turns on.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        headers = {
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}",  # renewed every hour
            "Content-Type": f"application/{media_type}",
        }
        try:
            with closing(HTTPSConnection(host, port, timeout=_REQUEST_S, context=trust)) as server:
                server.request(method, path, json.dumps(body), headers)
                answer = server.getresponse()
            if answer.status in (HTTPStatus.OK, HTTPStatus.ACCEPTED, HTTPStatus.NOT_FOUND):
                return
            problem = f"{answer.status} {answer.reason}"
        except (OSError, HTTPException) as error:
            problem = str(error)
        if time.monotonic() > deadline:
            raise FerryError(f"it cannot have the API server at {host} start the job: {problem}")
        time.sleep(2)
