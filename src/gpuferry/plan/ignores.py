"""The rules by which files stay on the user's machine: ignore files, and known credentials.

`.gitignore` is read here only where there is no repository to ask.
"""

import re
from collections.abc import Container
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpuferry.plan import textfiles
from gpuferry.plan.memos import remembered

_NEVER = "(?!)"
MAX_KEY_BYTES = 32 * 1024  # no larger file is examined for a private key

_CREDENTIAL_FOLDERS = {
    *(".ssh", ".aws", ".azure", ".gnupg", ".kube", ".kaggle", ".oci", ".password-store"),
}
_CREDENTIAL_FILES = {
    *(".envrc", ".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf"),
    *(".s3cfg", ".boto", ".passwd-s3fs", "rclone.conf", ".vault-token", "kubeconfig", ".dockercfg"),
    *("kaggle.json", ".comet.config", "clearml.conf", ".databrickscfg", ".modal.toml", ".hf_token"),
    *("credentials.json", "application_default_credentials.json", ".secrets"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
}
_KEY_STORES = (".p12", ".pfx", ".ppk", ".jks", ".keytab")
_IN_FOLDERS = (  # common names that are credentials only in these folders
    *("/.docker/config.json", "/.dvc/config.local", "/.config/gcloud", "/.config/gh"),
    *("/.huggingface/token", "/huggingface/token", "/huggingface/stored_tokens"),
)
_EXAMPLES = {"example", "examples", "sample", "template", "tmpl", "dist", "default", "defaults"}
# Matches a key at the start of a line, or in the JSON field of Google's key files.
_PRIVATE_KEY = rb'(?m)(?:^(?:\xef\xbb\xbf)?|"private_key": *")-----BEGIN [A-Z0-9 ]*PRIVATE KEY'


class Rule(NamedTuple):
    """One line of an ignore file."""

    literal: str  # text that every matching path contains, so most rules need never be compiled
    glob: str
    base: str  # the ignore file's folder, with a trailing slash
    folders_only: bool

    @property
    def excludes(self) -> bool:
        return not self.glob.startswith("!")

    @property
    def asks_by_name(self) -> bool:
        """Say whether the rule includes a file by name, like `!.env.test` but not `!*.json`."""
        return not (self.excludes or self.glob[1:].rpartition("/")[2].startswith("*"))


class IgnoreFiles(NamedTuple):
    """The rules in force in one folder, from the ignore files of one name. Paths are absolute."""

    name: str
    rules: tuple[Rule, ...] = ()  # the strongest first

    def within(self, folder: str, names: Container[str]) -> "IgnoreFiles":
        """Add the rules of the folder's own file, if it is among the folder's `names`."""
        if self.name not in names:
            return self
        lines = textfiles.read_text(path := Path(folder, self.name)).split("\n")
        rules = [rule for line in lines if (rule := _parse(line, f"{folder.rstrip('/')}/"))]
        textfiles.require_decoded("".join(rule.glob for rule in rules), f"a pattern in {path}")
        return self._replace(rules=(*reversed(rules), *self.rules))

    def rule_for(self, path: str, *, is_folder: bool) -> Rule | None:
        """Return the rule that matches the path itself, regardless of rules on its folder."""
        for rule in self.rules:
            literal, glob, base, folders_only = rule
            if literal in path and (is_folder or not folders_only):
                subject = path[len(base) :] if "/" in glob else path.rpartition("/")[2]
                if _compile(glob).search(subject):
                    return rule
        return None

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        rule = self.rule_for(path, is_folder=is_folder)
        return rule is not None and rule.excludes

    def asks_inside(self, folder: str) -> bool:
        """Say whether a line such as `!FOLDER/file` names something inside the folder."""
        return any(
            f"{rule.base}{rule.glob[1:].lstrip('/')}".startswith(f"{folder}/")
            for rule in self.rules
            if not rule.excludes
        )


def _parse(line: str, base: str) -> Rule | None:
    glob = line if line.endswith("\\ ") else line.rstrip(" ")
    if not glob or glob.startswith("#"):
        return None
    folders_only, glob = glob.endswith("/"), glob.removesuffix("/")
    if glob.endswith("/**"):
        glob += "/*"
    literal = max(re.split(r"^!|\[.*|[*?/\\]", glob), key=len)
    return Rule(literal, glob, base, folders_only)


@cache
def _compile(glob: str) -> re.Pattern[str]:
    return re.compile(_as_regex(glob), re.DOTALL)


@remembered("pathspec")
def _as_regex(glob: str) -> str:
    from pathspec import GitIgnoreSpec

    try:
        patterns = GitIgnoreSpec.from_lines([glob]).patterns
    except (ValueError, re.error):
        patterns = []  # as in git, a malformed pattern matches nothing
    regex = getattr(patterns[0], "regex", None) if patterns else None
    # pathspec also matches whatever is below a match, which would let `!data` undo `*.csv` there.
    return str(regex.pattern.replace("(?P<ps_d>/)", _NEVER)) if regex else _NEVER


def is_named_as_credential(path: str, name: str, *, is_folder: bool) -> bool:
    """Say whether the name, the last part of the absolute path, is that of a credential."""
    if name.endswith(".py"):  # a fast path: every launch checks every file, and most are these
        return False
    if path.endswith(_IN_FOLDERS):
        return True
    if is_folder:
        return name in _CREDENTIAL_FOLDERS
    is_oauth_client = name.startswith("client_secret") and name.endswith(".json")
    return (
        name in _CREDENTIAL_FILES
        or name.endswith(_KEY_STORES)
        or is_oauth_client
        or is_env_file(name)
    )


def is_env_file(name: str) -> bool:
    """Recognise `.env`, `.env.local` and `prod.env`, but not `.env.example`."""
    is_one = name.startswith((".env.", ".env-", ".env_")) or name.endswith(".env")
    return is_one and _EXAMPLES.isdisjoint(re.split(r"[-._]", name.lower()))


def has_private_key(content: bytes) -> bool:
    return b"PRIVATE KEY" in content and bool(re.search(_PRIVATE_KEY, content))


def may_quote_a_key(path: str) -> bool:
    """Say whether the file is code or prose, which a job needs even if it has a key for a test."""
    return path.endswith((".py", ".sh", ".ipynb", ".md", ".rst"))
