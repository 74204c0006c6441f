"""Lists and hashes a `--data` path, in memory that does not grow with the number of its files.

Everything is a stream in the order of the paths, kept in temporary files. A walk gives each file's
version. If all versions are as last time, the cached index holds. Otherwise the walk is merged with
that index, and only the files that differ are read.
"""

import errno
import hashlib
import heapq
import marshal
import os
import stat
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from gpuferry.core.model import tree
from gpuferry.core.model.plan import DATA_NAME
from gpuferry.core.rpc.delta import LARGE_BYTES
from gpuferry.core.rpc.supply import Advance, WantedFile
from gpuferry.core.system import files, tempfiles
from gpuferry.core.system.errors import ContentChanged, FerryError, UsageError
from gpuferry.plan import hashes, homes, ignores
from gpuferry.plan.ignores import IgnoreFiles
from gpuferry.version import __version__

Progress = Callable[[int], AbstractContextManager[Advance]]  # shows progress, given total bytes

# A path, and its size, executable bit, inode, mtime and ctime. A plain tuple is the quickest.
_Row = tuple[str, tuple[int, int, int, int, int] | None]  # a folder has None
_LEADS_NOWHERE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR)
_BATCH_ROWS = 2048
_MOST_SORTED_AT_ONCE = 50_000
_MARSHAL_FORMAT = 2  # the last format in which equal values always give equal bytes


class Summary(NamedTuple):
    stamp: str  # the hash of the walk and of the rules, or "" if a file changed too recently
    digest: str  # of the tree
    tree_bytes: int
    files: int
    size: int
    credentials: list[str]  # the files that stay behind, by their paths in the tree


class DataSet:
    """The files at one `--data` path. The user named the path, so links are followed.

    Ignore files do not apply, but credentials are left out unless `.ferryignore` asks for them.
    A `.git` counts as a credential, since its remote often holds a token.
    """

    def __init__(
        self, project: Path, path: str, env_files: Collection[str], progress: Progress
    ) -> None:
        self._top = str(project / path)
        if not os.path.exists(self._top):
            raise UsageError(
                f"--data: there is no {self._top}",
                f"correct the path, or --link {path}=HOSTPATH if it is on the host",
            )
        self.warnings: list[str] = []
        self._rules = IgnoreFiles(".ferryignore").within(str(project), os.listdir(project))
        self._secret_files = sorted(os.path.realpath(path) for path in env_files)
        self._credential_folders: list[str] = []
        self._settled_ns = hashes.settled_before_ns()
        self._cache = _cache_path(self._top)
        walk = _Spool.of(chain([[self._row(DATA_NAME, os.stat(self._top))]], self._walk_top()))
        stamp = files.digest_of(
            repr((walk.digest, self._rules, self._secret_files, __version__)).encode()
        )
        earlier, self._index = _read_cache(self._cache)
        if earlier and earlier.stamp == stamp:
            self.summary = earlier
        else:
            self.summary = self._reindex(walk, stamp, progress)
            self._save()
        self.is_new = not earlier or earlier.digest != self.summary.digest
        self.credentials = []  # with a slash after a folder
        for name in (*self._credential_folders, *self.summary.credentials):
            if os.path.realpath(local := self._local(name)) in self._secret_files:
                self.warnings.append(f"{local} holds secrets, and is not sent as data")
            else:
                self.credentials.append(path + name.removeprefix(DATA_NAME))

    def encoded_tree(self) -> Iterator[bytes]:
        """Yield the tree. It has no times, so content alone decides whether a host has it."""
        return tree.encode_in_parts(
            {
                path: (tree.FILE, version[1], version[0], 0, digest)
                if version
                else (tree.FOLDER, stat.S_IXUSR, 0, 0, "")
                for path, (version, digest) in batch
            }
            for batch in self._index.batches()
        )

    def read_files(self, wanted: Sequence[WantedFile]) -> Iterator[bytes]:
        for path, size, digest in wanted:
            try:
                content = files.read_small(self._local(path), size)
            except OSError:
                raise ContentChanged(digest) from None
            if len(content) != size:
                raise ContentChanged(digest)
            yield content

    def find(self, digest: str, *, only_large: bool) -> tuple[str, int] | None:
        """Return the path and size of a file with this hash. `only_large` saves memory."""
        return (self._large_files if only_large else self._all_files).get(digest)

    def forget(self) -> None:
        self._cache.unlink(missing_ok=True)

    @cached_property
    def _large_files(self) -> dict[str, tuple[str, int]]:
        return self._files_from(LARGE_BYTES)

    @cached_property
    def _all_files(self) -> dict[str, tuple[str, int]]:
        return self._files_from(0)

    def _files_from(self, least_bytes: int) -> dict[str, tuple[str, int]]:
        return {
            digest: (self._local(path), version[0])
            for path, (version, digest) in self._index
            if version and version[0] >= least_bytes
        }

    def _local(self, path: str) -> str:
        return self._top + path[len(DATA_NAME) :]

    def _is_asked_for(self, path: str, *, is_folder: bool) -> bool:
        rule = self._rules.rule_for(self._local(path), is_folder=is_folder)
        return path == DATA_NAME or bool(rule and rule.asks_by_name)

    def _is_named_as_credential(self, path: str, *, is_folder: bool) -> bool:
        name = path.rpartition("/")[2]
        is_one = ignores.is_named_as_credential(self._local(path), name, is_folder=is_folder)
        return (is_one or name == ".git") and not self._is_asked_for(path, is_folder=is_folder)

    @staticmethod
    def _row(path: str, info: os.stat_result) -> _Row:
        if stat.S_ISDIR(info.st_mode):
            return path, None
        mode = info.st_mode & stat.S_IXUSR
        return path, (info.st_size, mode, info.st_ino, info.st_mtime_ns, info.st_ctime_ns)

    def _walk_top(self) -> Iterator[list[_Row]]:
        if os.path.isdir(self._top):
            yield from self._walk(DATA_NAME, {os.path.realpath(self._top)})
        elif not os.path.isfile(self._top):
            raise UsageError(f"--data: {self._top} is neither a file nor a folder")

    def _walk(self, folder: str, ancestors: set[str]) -> Iterator[list[_Row]]:
        """Yield batches of what is inside a folder, in the order of whole paths."""
        rows: list[_Row] = []
        entered: dict[str, str] = {}  # the real paths of subfolders whose content is still to come
        try:
            with files.opened_folder(self._local(folder)) as descriptor:
                for name in _sorted(_sort_keys(descriptor)):
                    path = f"{folder}/{name}"
                    if name[-1] == "/":
                        if real := entered.pop(path[:-1], None):
                            yield rows
                            yield from self._walk(path[:-1], ancestors | {real})
                            rows = []
                        continue
                    try:
                        info = os.stat(name, dir_fd=descriptor)
                    except OSError as error:
                        if error.errno not in _LEADS_NOWHERE:
                            raise
                        if os.path.islink(link := self._local(path)):  # else just deleted
                            self.warnings.append(f"the link {link} leads nowhere, and is not sent")
                        continue
                    if stat.S_ISREG(mode := info.st_mode):  # `_row`, inlined for speed
                        times = info.st_mtime_ns, info.st_ctime_ns
                        rows.append((path, (info.st_size, mode & 0o100, info.st_ino, *times)))
                    elif stat.S_ISDIR(mode) and (real := self._way_into(path, ancestors)):
                        entered[path] = real
                        rows.append((path, None))
                    if len(rows) >= _BATCH_ROWS:
                        yield rows
                        rows = []
        except OSError as error:
            raise FerryError(
                f"cannot list {self._local(folder)}: {error.strerror}",
                "move it out of the data, or give yourself the right to read it",
            ) from None
        yield rows

    def _way_into(self, path: str, ancestors: Collection[str]) -> str | None:
        """Return a folder's real path, or None if it is not to be sent."""
        if self._is_named_as_credential(path, is_folder=True):
            self._credential_folders.append(f"{path}/")
        elif (real := os.path.realpath(self._local(path))) in ancestors:
            self.warnings.append(f"the link {self._local(path)} leads in a circle, and is not sent")
        else:
            return real
        return None

    def _reindex(self, walk: "_Spool", stamp: str, progress: Progress) -> Summary:
        secrets = {os.stat(p).st_ino: p for p in self._secret_files if os.path.exists(p)}
        credentials: list[str] = []
        count = size = 0

        def indexed(advance: Advance) -> Iterator[tuple[str, tuple[Any, str]]]:
            nonlocal stamp, count, size
            for path, version, digest in _with_known_hashes(walk, self._index):
                if version is None:
                    yield path, (None, "")
                    continue
                secret = secrets.get(version[2])
                is_secret = secret and os.path.samefile(secret, self._local(path))
                if is_secret or self._is_named_as_credential(path, is_folder=False):
                    credentials.append(path)
                    continue
                is_key = False
                if digest is None:
                    digest, is_key = hashes.read(self._local(path), version[0], advance)
                if is_key and not (
                    ignores.may_quote_a_key(path) or self._is_asked_for(path, is_folder=False)
                ):
                    credentials.append(path)
                    continue
                if is_young := version[4] >= self._settled_ns:
                    stamp = ""
                count, size = count + 1, size + version[0]
                # Without its inode and times, the file is read again next time.
                yield path, (version[:2] if is_young or is_key else version, digest)

        rows = _with_known_hashes(walk, self._index)
        with progress(sum(v[0] for _, v, digest in rows if v and not digest)) as advance:
            self._index = _Spool.of(_batched(indexed(advance), _BATCH_ROWS))
        return Summary(stamp, *files.digest_and_size(self.encoded_tree()), count, size, credentials)

    def _save(self) -> None:
        with suppress(OSError):
            files.private_folder(self._cache.parent)
            with tempfiles.replacing(self._cache) as temporary, open(temporary, "wb") as file:
                file.write(_framed([tuple(self.summary)]))
                file.writelines(map(_framed, self._index.batches()))
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the summary without its rows


def last_digest(project: Path, path: str) -> str | None:
    """Return the tree that a data path had at its last launch, without looking at its files."""
    summary, _ = _read_cache(_cache_path(str(project / path)))
    return summary.digest if summary else None


def _cache_path(top: str) -> Path:
    return homes.cache_folder() / "data" / files.digest_of(os.fsencode(top))[:24]


def _read_cache(path: Path) -> tuple[Summary | None, "_Spool"]:
    with suppress(OSError, ValueError, EOFError, TypeError, StopIteration):
        spool = _Spool(os.open(path, os.O_RDONLY))
        return Summary(*spool.take_first()), spool
    return None, _Spool(os.open(os.devnull, os.O_RDONLY))


def _with_known_hashes(walk: "_Spool", index: "_Spool") -> Iterator[tuple[str, Any, str | None]]:
    cursor: tree.Cursor[tuple[Any, str]] = tree.Cursor(index)
    for path, version in walk:
        known = cursor.find(path)
        yield path, version, known[1] if known and known[0] == version else None


def _sort_keys(folder: int) -> Iterator[str]:
    """Yield each name, and for a folder also `NAME/`, which sorts where its content belongs."""
    with os.scandir(folder) as items:
        for item in items:
            yield item.name
            try:
                if item.is_dir():
                    yield f"{item.name}/"
            except OSError as error:
                if error.errno not in _LEADS_NOWHERE:
                    raise


def _sorted(names: Iterator[str]) -> Iterable[str]:
    runs = _batched(names, _MOST_SORTED_AT_ONCE)
    if len(first := next(runs, [])) < _MOST_SORTED_AT_ONCE:
        return sorted(first)
    spools = [_Spool.of(_batched(sorted(run), _BATCH_ROWS)) for run in chain([first], runs)]
    return heapq.merge(*spools)


def _batched(items: Iterable[Any], count: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, count)), [])


def _framed(batch: Sequence[Any]) -> bytes:
    content = marshal.dumps(list(batch), _MARSHAL_FORMAT)
    return len(content).to_bytes(4, "big") + content


class _Spool:
    """Rows in a file, which any number of threads can read as often as they like."""

    def __init__(self, descriptor: int, digest: str = "") -> None:
        self.digest = digest
        self._descriptor = descriptor
        self._start = 0
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, batches: Iterable[Sequence[Any]]) -> "_Spool":
        hasher = hashlib.sha256()
        # Avoid /tmp, which may be kept in memory.
        with tempfile.TemporaryFile(dir=files.private_folder(homes.cache_folder())) as file:
            for content in map(_framed, filter(None, batches)):
                file.write(content)
                hasher.update(content)
            return cls(os.dup(file.fileno()), hasher.hexdigest())

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Any]]:
        return (batch for batch, _ in self._read())

    def take_first(self) -> Any:
        """Remove and return the first row, which must be alone in its batch."""
        [row], self._start = next(self._read())
        return row

    def _read(self) -> Iterator[tuple[list[Any], int]]:
        offset = self._start
        while length := int.from_bytes(os.pread(self._descriptor, 4, offset), "big"):
            batch = marshal.loads(os.pread(self._descriptor, length, offset + 4))
            offset += 4 + length
            yield batch, offset
