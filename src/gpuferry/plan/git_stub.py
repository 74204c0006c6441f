"""Builds a small `.git` for the job's copy, in which git answers as it does on the client.

It holds the current commit with its lists of files, an index, and the nearest tags. The commits
between those tags and HEAD are empty placeholders, and so is the committed content of every edited
file. So no history, remote or configuration of the user's travels.
"""

import hashlib
import os
import re
import struct
import zlib
from bisect import bisect_right
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree
from gpuferry.plan.repository import Git, Repository

_SUBMODULE = 0o160000
_NOBODY = "ferry <>"
# The ways in which people and build tools ask for the nearest tag.
_DESCRIPTIONS = ((), ("--tags",), ("--tags", "--match=*[0-9]*"), ("--tags", "--match=v[0-9]*"))
_OBJECT_TYPES = {"commit": 1, "tree": 2, "blob": 3, "tag": 4}
_ASSUME_UNCHANGED = 0x8000
_LONGEST_NAME = 0xFFF


class IndexEntry(NamedTuple):
    path: bytes
    mode: int
    object_id: str
    stage: int  # not 0 in a conflict
    size: int = 0
    mtime_s: int = 0
    is_assumed_unchanged: bool = False


def _index_file(entries: Sequence[IndexEntry], algorithm: str) -> bytes:
    """Return an index of version 2, as in gitformat-index(5). Entries must be in git's order."""
    parts = [struct.pack(">4sII", b"DIRC", 2, len(entries))]
    for entry in entries:
        flags = entry.stage << 12 | min(len(entry.path), _LONGEST_NAME)
        flags |= _ASSUME_UNCHANGED if entry.is_assumed_unchanged else 0
        row = struct.pack(">8xI12xI8xI", entry.mtime_s % 2**32, entry.mode, entry.size % 2**32)
        row += bytes.fromhex(entry.object_id) + struct.pack(">H", flags) + entry.path
        parts.append(row + bytes(8 - len(row) % 8))
    return _with_checksum(b"".join(parts), algorithm)


class Pack:
    """A pack file being written, as gitformat-pack(5) defines it.

    Git's own commands cannot write a pack or an index for files and objects that exist only on
    another machine.
    """

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm
        self._objects: dict[bytes, bytes] = {}

    def add(self, kind: str, content: bytes) -> str:
        """Add an object, and return its id."""
        name = hashlib.new(self._algorithm, b"%s %d\0" % (kind.encode(), len(content)) + content)
        header, size = [_OBJECT_TYPES[kind] << 4 | len(content) & 0xF], len(content) >> 4
        while size:
            header[-1] |= 0x80
            header.append(size & 0x7F)
            size >>= 7
        self._objects[name.digest()] = bytes(header) + zlib.compress(content)
        return name.hexdigest()

    def files(self) -> dict[str, bytes]:
        """Return the pack and its index of version 1, by their paths inside `.git`."""
        names, rows = sorted(self._objects), []
        pack = bytearray(struct.pack(">4sII", b"PACK", 2, len(names)))
        for name in names:
            rows.append(struct.pack(">I", len(pack)) + name)
            pack += self._objects[name]
        checksum = hashlib.new(self._algorithm, pack).digest()
        first_bytes = [name[0] for name in names]
        fan_out = struct.pack(">256I", *(bisect_right(first_bytes, n) for n in range(256)))
        stem = f"objects/pack/pack-{checksum.hex()}"
        return {
            f"{stem}.pack": bytes(pack) + checksum,
            f"{stem}.idx": _with_checksum(b"".join([fan_out, *rows, checksum]), self._algorithm),
        }


def _with_checksum(content: bytes, algorithm: str) -> bytes:
    return content + hashlib.new(algorithm, content).digest()


def commit_files(repository: Repository) -> dict[str, bytes]:
    """Return the files that depend only on the commit, the branch and the tags."""
    top, commit, branch = repository.top, repository.commit, repository.branch
    files = {"HEAD": os.fsencode(f"ref: refs/heads/{branch}\n" if branch else f"{commit}\n")}
    if commit is None:
        return files
    descriptions = [Git(top, "describe", "--long", *how, commit) for how in _DESCRIPTIONS]
    folders = Git(top, "ls-tree", "-r", "-d", "-z", commit)
    short_id = Git(top, "rev-parse", "--short", commit)
    rows = (row.split(maxsplit=3) for row in folders.output().split(b"\0")[:-1])
    tree_ids = [object_id.decode() for _, kind, object_id, _ in rows if kind == b"tree"]
    original, *trees = _read_objects(repository, [commit, f"{commit}^{{tree}}", *tree_ids])
    pack = Pack(_algorithm(commit))
    pack.add("commit", original)
    for content in trees:
        pack.add("tree", content)
    distances = {commit: 0, **_distances_to_tags(repository, descriptions)}
    chain = _add_placeholder_commits(pack, max(distances.values()))
    header, _, message = original.partition(b"\n\n")
    first_line, _, rest = re.sub(rb"\nparent \w+", b"", header).partition(b"\n")
    parent = f"parent {chain[0]}\n".encode() if chain else b""
    grafted = pack.add("commit", b"%s\n%s%s\n\n%s" % (first_line, parent, rest, message))
    refs = {f"refs/heads/{branch}": commit} if branch else {}
    if grafted != commit:
        refs[f"refs/replace/{commit}"] = grafted
    stand_ins = {tagged: [commit, *chain][distance] for tagged, distance in distances.items()}
    refs.update(_add_tags(pack, repository, stand_ins))
    files.update({name: f"{object_id}\n".encode() for name, object_id in refs.items()})
    files["abbrev"] = b"[core]\n\tabbrev = %d\n" % len(short_id.output().strip())
    return {**files, **pack.files()}


def index_files(repository: Repository, sent: Tree, excluded: Collection[str]) -> dict[str, bytes]:
    """Return the files from which git tells what has been edited.

    `sent` and `excluded` have paths from the top of the repository. Git must ignore `excluded`.
    """
    entries, has_modes = [], True
    for row in Git(repository.top, "ls-files", "--stage", "-z").output().split(b"\0")[:-1]:
        fields, _, name = row.partition(b"\t")
        mode, object_id, stage = fields.decode().split()
        entry = IndexEntry(name, int(mode, 8), object_id, int(stage))
        copy, change = sent.get(path := os.fsdecode(name)), repository.changes.get(path)
        if (change and not change.is_staged_only) or (copy and entry.mode == _SUBMODULE):
            entries.append(entry)  # git examines the job's copy, and sees the same changes as here
        elif copy and copy.kind == tree.FILE and entry.mode & 0o600:
            entries.append(entry._replace(size=copy.size, mtime_s=copy.mtime_ns // 10**9))
            has_modes &= copy.mode & 0o100 == entry.mode & 0o100
        else:
            entries.append(entry._replace(is_assumed_unchanged=True))
    algorithm = _algorithm(repository.commit or next((e.object_id for e in entries), ""))
    pack, replacements = Pack(algorithm), []
    for blob in sorted({blob for change in repository.changes.values() for blob in change.blobs}):
        if int(blob, 16):
            placeholder = pack.add("blob", f"[ferry did not send git's version {blob}]\n".encode())
            replacements.append(f"{placeholder} refs/replace/{blob}\n")
    patterns = [
        "__pycache__/",
        *("/" + re.sub(r"[*?[\\ ]", r"\\\g<0>", p) for p in sorted(excluded)),
    ]
    return {
        "config": _config(algorithm, has_modes),
        "index": _index_file(entries, algorithm),
        "info/exclude": os.fsencode("\n".join(patterns) + "\n"),
        "packed-refs": "".join(replacements).encode(),
        **(pack.files() if replacements else {}),
    }


def _config(algorithm: str, has_modes: bool) -> bytes:
    """Have git judge files by size and time alone, which the job's copy preserves."""
    lines = [
        "[core]",
        f"repositoryformatversion = {0 if algorithm == 'sha1' else 1}",
        f"filemode = {has_modes}",
        "checkStat = minimal",
        "trustctime = false",
        "[include]",
        "path = abbrev",
        *(() if algorithm == "sha1" else ("[extensions]", f"objectformat = {algorithm}")),
    ]
    return "".join(f"{line}\n" for line in lines).encode()


def _distances_to_tags(repository: Repository, descriptions: list[Git]) -> dict[str, int]:
    """Return how many commits lie between HEAD and each tagged commit that `describe` names."""
    # An annotated tag is listed twice, the second time with `^{}` and the id of its commit.
    rows = (line.split(" ", 1) for line in os.fsdecode(repository.tags).splitlines())
    commits = {name.removesuffix("^{}"): object_id for object_id, name in rows}
    distances = {}
    for description in descriptions:
        if answer := os.fsdecode(description.output(may_fail=True)).strip():
            tag, distance, _ = answer.rsplit("-", 2)
            if tagged := commits.get(f"refs/tags/{tag}"):
                distances[tagged] = int(distance)
    return distances


def _add_placeholder_commits(pack: Pack, count: int) -> list[str]:
    """Add a chain of empty commits, and return their ids, the newest first."""
    chain: list[str] = []
    for _ in range(count):
        lines = [f"tree {pack.add('tree', b'')}", *(f"parent {parent}" for parent in chain[-1:])]
        lines += [f"author {_NOBODY} 0 +0000", f"committer {_NOBODY} 0 +0000"]
        chain.append(pack.add("commit", "\n".join([*lines, "", "Not sent by ferry\n"]).encode()))
    return chain[::-1]


def _add_tags(pack: Pack, repository: Repository, stand_ins: dict[str, str]) -> dict[str, str]:
    """Move the tags of the commits in `stand_ins` to their placeholders, and return the refs."""
    if not repository.tags:
        return {}
    fields = "--format=%(refname) %(objectname) %(*objectname) %(taggerdate:unix)"
    chosen = [f"--points-at={commit}" for commit in stand_ins]
    listed = Git(repository.top, "for-each-ref", fields, *chosen, "refs/tags").output()
    refs = {}
    for line in os.fsdecode(listed).splitlines():
        name, object_id, tagged, date = line.split(" ")
        if tagged in stand_ins:  # the date decides among the annotated tags of one commit
            header = f"object {stand_ins[tagged]}\ntype commit\ntag {name.split('/', 2)[2]}"
            content = f"{header}\ntagger {_NOBODY} {date or 0} +0000\n\n"
            refs[name] = pack.add("tag", os.fsencode(content))
        elif object_id in stand_ins:
            refs[name] = stand_ins[object_id]
    return refs


def _read_objects(repository: Repository, names: list[str]) -> list[bytes]:
    request = "".join(f"{name}\n" for name in names).encode()
    answer = Git(repository.top, "cat-file", "--batch").output(request)
    objects, start = [], 0
    while start < len(answer):  # each is a line that ends in its size, its bytes, and a newline
        body = answer.index(b"\n", start) + 1
        end = body + int(answer[start:body].split()[-1])
        objects.append(answer[body:end])
        start = end + 1
    return objects


def _algorithm(object_id: str) -> str:
    return "sha256" if len(object_id) == 64 else "sha1"
