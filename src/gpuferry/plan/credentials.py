"""Recognises the files that hold credentials, which stay on the user's machine."""

import re

MAX_KEY_BYTES = 32 * 1024  # no larger file is examined for a private key

_FOLDERS = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".kaggle", ".oci", ".password-store"}
_FILES = {
    *(".envrc", ".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf"),
    *(".s3cfg", ".boto", ".passwd-s3fs", "rclone.conf", ".vault-token", "kubeconfig", ".dockercfg"),
    *("kaggle.json", ".comet.config", "clearml.conf", ".databrickscfg", ".modal.toml", ".hf_token"),
    *("credentials.json", "application_default_credentials.json", ".secrets"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
}
_KEY_STORES = (".p12", ".pfx", ".ppk", ".jks", ".keytab")
_IN_FOLDERS = (  # names that are too common to count wherever they are
    *("/.docker/config.json", "/.dvc/config.local", "/.config/gcloud", "/.config/gh"),
    *("/.huggingface/token", "/huggingface/token", "/huggingface/stored_tokens"),
)
_EXAMPLES = {"example", "examples", "sample", "template", "tmpl", "dist", "default", "defaults"}
# At the start of a line, or as Google's key files have it.
_PRIVATE_KEY = rb'(?m)(?:^(?:\xef\xbb\xbf)?|"private_key": *")-----BEGIN [A-Z0-9 ]*PRIVATE KEY'


def is_named_as_one(path: str, name: str, *, is_folder: bool) -> bool:
    """Say whether the name, the last part of the absolute path, is that of a credential."""
    if name.endswith(".py"):  # most files of most projects, and every launch asks about each
        return False
    if path.endswith(_IN_FOLDERS):
        return True
    if is_folder:
        return name in _FOLDERS
    is_oauth_client = name.startswith("client_secret") and name.endswith(".json")
    return name in _FILES or name.endswith(_KEY_STORES) or is_oauth_client or is_env_file(name)


def is_env_file(name: str) -> bool:
    """Recognise `.env`, `.env.local` and `prod.env`, but not `.env.example`."""
    is_one = name.startswith((".env.", ".env-", ".env_")) or name.endswith(".env")
    return is_one and _EXAMPLES.isdisjoint(re.split(r"[-._]", name.lower()))


def has_private_key(content: bytes) -> bool:
    return b"PRIVATE KEY" in content and bool(re.search(_PRIVATE_KEY, content))


def may_quote_a_key(path: str) -> bool:
    """Say whether the file is code or prose, which a job needs even if it has a key for a test."""
    return path.endswith((".py", ".sh", ".ipynb", ".md", ".rst"))
