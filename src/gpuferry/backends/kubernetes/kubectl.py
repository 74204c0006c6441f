"""Runs the user's kubectl in one namespace, and turns its failures into ferry's errors."""

import json
import os
import re
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpuferry.core.system import files, records
from gpuferry.core.system.errors import FerryError, LinkLost, UsageError
from gpuferry.core.system.records import Json
from gpuferry.link.transport import last_line
from gpuferry.plan import homes

# A credential plug-in's output is held back this long. With a valid token it has finished by then,
# and the next command repeats any error.
_QUIET_S = 1
_TIME_LIMIT = "--request-timeout=30s"
_UIDS = '--output=jsonpath={.metadata.uid}{"\\n"}'
_PLUGIN = "--output=jsonpath={.users[*].user.exec.command}"
_UNREACHABLE = re.compile(
    r"Unable to connect|connection (to the server .* was )?refused|i/o timeout|Timeout exceeded"
    r"|deadline exceeded|no such host|TLS handshake|ServiceUnavailable|etcdserver|\bEOF\b"
)


class Forbidden(FerryError):
    pass


class Kubectl:
    def __init__(self, place: str) -> None:
        """`place` is CONTEXT or CONTEXT/NAMESPACE."""
        if not re.fullmatch(r"[^\s,/](\S*[^\s,/])?", place) or "," in place:
            raise UsageError(f"k8s:{place} names no single context", "k8s:CONTEXT[/NAMESPACE]")
        if not shutil.which("kubectl"):
            raise FerryError("there is no kubectl on the PATH", "install it, with its kubeconfig")
        self.name = f"k8s:{place}"
        self._place = place
        self._context, self._namespace = place, ""

    def identify(self) -> str:
        """Return the user's name in the cluster, the same from any computer. It is cached."""
        key = files.digest_of(os.fsencode(repr((self._place, os.environ.get("KUBECONFIG")))))
        path = homes.cache_folder() / "hosts" / f"k8s-{key[:24]}.json"
        if (known := records.read_cache(path)) and "has_plugin" in known:
            self._context, self._namespace = known["context"], known["namespace"]
            if known["has_plugin"]:
                self._log_in()
            return str(known["user"])
        self._find_context()
        if has_plugin := bool(self.run("config", "view", "--minify", _PLUGIN).strip()):
            self._log_in()
        try:
            user = self.json("auth", "whoami")["status"]["userInfo"]["username"]
        except LinkLost:
            raise
        except FerryError as error:
            if "selfsubjectreview" not in error.message.lower():
                raise
            user = os.environ.get("USER", "user")
        with suppress(OSError):
            files.private_folder(path.parent)
            known = {"context": self._context, "namespace": self._namespace, "user": user}
            records.write(path, {**known, "has_plugin": has_plugin})
        return str(user)

    def command(self, *arguments: str) -> list[str]:
        namespace = [f"--namespace={self._namespace}"] if self._namespace else []
        return ["kubectl", f"--context={self._context}", *namespace, *arguments]

    def run(self, *arguments: str, given: object = None) -> str:
        """Run kubectl with `given` as JSON on its input, and return its output."""
        done = subprocess.run(
            self.command(_TIME_LIMIT, *arguments),
            input=json.dumps(given) if given else "",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise self.explain(done.stderr) or FerryError(f"{self.name}: {_said(done.stderr)}")
        return done.stdout

    def json(self, *arguments: str, given: object = None) -> Any:
        return json.loads(self.run(*arguments, "--output=json", given=given))

    def items(self, kinds: str, *options: str) -> list[Json]:
        return list(self.json("get", kinds, *options)["items"])

    def find(self, name: str) -> Json | None:
        """Return the object KIND/NAME, if it exists."""
        text = self.run("get", name, "--ignore-not-found", "--output=json")
        return json.loads(text) if text.strip() else None

    def can_i(self, verb: str, kind: str) -> bool:
        command = self.command(_TIME_LIMIT, "auth", "can-i", verb, kind)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode and (error := self.explain(done.stderr)):
            raise error
        return done.returncode == 0

    def create(self, objects: Sequence[Json], patch: str | None) -> str:
        """Create the objects unless they exist, and return the last one's uid."""
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        # Looking for misspelt fields takes time, and only a patch can have any.
        strictness = f"--validate={str(bool(patch)).lower()}"
        try:
            return self.run("create", "-f-", strictness, _UIDS, given=listing).split()[-1]
        except FerryError as error:
            if patch and (fields := re.findall(r'unknown field "?[\w.\[\]]+"?', error.message)):
                raise UsageError(
                    f"{patch}: {', '.join(fields)}", "kubectl explain pod.spec"
                ) from None
            if "already exists" not in error.message:
                raise
        return self.run("get", "-f-", _UIDS, given=objects[-1]).strip()

    def add_metadata(self, name: str, **metadata: object) -> None:
        self.run("patch", name, "--type=merge", f"--patch={json.dumps({'metadata': metadata})}")

    def delete(self, names: Sequence[str], *, waits: bool) -> None:
        how = ("--cascade=foreground", "--timeout=30s") if waits else ("--wait=false",)
        try:
            self.run("delete", *names, "--ignore-not-found", *how)
        except FerryError as error:
            if "timed out waiting" not in error.message:  # a lost node keeps its pods for long
                raise

    def explain(self, stderr: str) -> FerryError | None:
        """Return the error for a failure that any kubectl command can have, or else None."""
        said = _said(stderr)
        if re.search(r"context .*(does not exist|not found)|context was not found", stderr):
            return UsageError(
                f"kubectl has no context {self._context}", "kubectl config get-contexts"
            )
        if re.search(r"must be logged in|Unauthorized|provide credentials", stderr):
            return FerryError(f"{self.name} refused your login: {said}", "log in again for kubectl")
        if re.search(r"\bUser \S+ cannot ", stderr):
            hint = "k8s:CONTEXT/NAMESPACE with your own, or ask for the Role in docs/kubernetes.md"
            return Forbidden(f"{self.name} forbids it: {said}", hint)
        if re.search(r'namespaces "\S+" not found', stderr):
            return UsageError(f"{self.name}: {said}", "k8s:CONTEXT/NAMESPACE")
        if "forbidden" in stderr.lower():
            return Forbidden(f"{self.name} forbids it: {said}")
        if _UNREACHABLE.search(stderr):
            hint = f"check that `kubectl --context {self._context} get pods` works"
            return LinkLost(f"cannot reach {self.name}: {said}", hint)
        return None

    def _log_in(self) -> None:
        _let_plugin_ask(self.command(_TIME_LIMIT, "get", "--raw=/version"))

    def _find_context(self) -> None:
        """Split off the namespace. A context's own name can have slashes, as on EKS."""
        contexts = self.run("config", "get-contexts", "--output=name").splitlines()
        if self._place not in contexts:
            self._context, _, self._namespace = self._place.rpartition("/")
        if self._context not in contexts:
            hint = f"one of {', '.join(contexts)}" if contexts else "set KUBECONFIG"
            raise UsageError(f"kubectl has no context {self._context or self._place}", hint)


def _said(stderr: str) -> str:
    return re.sub(
        r'^(Error from server[^:]*|error): (error when \w+ "STDIN": )?', "", last_line(stderr)
    )


def _let_plugin_ask(command: list[str]) -> None:
    """Run a harmless command, and show what the credential plug-in says if it asks the user."""
    keyboard = None if os.isatty(0) else subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=keyboard, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as kubectl:
        assert kubectl.stderr
        unshown, said_at = b"", 0.0
        # Do not wait for EOF, since a browser that the plug-in opened may hold the pipe.
        while kubectl.poll() is None:
            if select.select([kubectl.stderr], [], [], 0.02)[0]:
                said_at = said_at if unshown else time.monotonic()
                unshown += os.read(kubectl.stderr.fileno(), 4096)
            if unshown and time.monotonic() - said_at > _QUIET_S:
                print(unshown.decode(errors="replace"), end="", file=sys.stderr, flush=True)
                unshown = b""
