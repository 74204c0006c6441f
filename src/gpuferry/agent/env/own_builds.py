"""Builds the project's own packages in a job's copy, and compiles each version of them once."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator

from gpuferry.agent.env import local_packages
from gpuferry.agent.env.environments import Environment
from gpuferry.agent.store import purges
from gpuferry.agent.store.jobs import Job
from gpuferry.agent.store.scanning import Scan
from gpuferry.core.model import tree
from gpuferry.core.model.tree import Tree
from gpuferry.core.system import files, records
from gpuferry.core.system.locks import FileLock

# Files of these kinds change from run to run, and nothing is compiled from them.
_NOT_COMPILED = re.compile(
    r"(?i)(?<!CMakeLists)\.(py|ipynb|ya?ml|jsonl?|gin|txt|md|rst|csv|tsv|log|sh|sbatch|slurm"
    r"|png|jpe?g|gif|pdf|mp4|wav|np[yz]|pth?|ckpt|pkl|h5|safetensors|parquet|zip|gz)$"
)
_LARGEST_SOURCE_BYTES = 2**24


def install(
    job: Job, environment: Environment, build: Callable[[], list[str]], wait: Callable[[], None]
) -> list[str]:
    """Call `build`, unless an earlier job has compiled the same sources for the same packages.

    Return what `build` returned: the library folders with which the compiled code loads.
    """
    before = Scan(job)
    saved = job.root.tools / "builds" / _key(job, environment, before.entries)
    with _recording_products(job, before):
        witnesses = records.read_cache(saved / "ready.json").get("witnesses", ())
        if job.plan.stack.refreshed_by == job.id or purges.has_lost_any(saved, witnesses):
            (saved / "ready.json").unlink(missing_ok=True)
        if not (saved / "ready.json").exists():
            with FileLock(job.root.locks / f"build-{saved.name}").holding(wait):
                if not (saved / "ready.json").exists():
                    libraries = build()
                    _save(job, environment, _written_since(job, before), libraries, saved)
                    return libraries
        return _restore(job, environment, saved)


@contextmanager
def _recording_products(job: Job, before: Scan) -> Iterator[None]:
    """Record what is written to the job's copy meanwhile, so that it does not count as output."""
    try:
        yield
    finally:
        job.task.record_built(_written_since(job, before))


def _written_since(job: Job, before: Scan) -> Tree:
    now = Scan(job)
    return {p: e for p, e in now.entries.items() if now.ctimes_ns.get(p) != before.ctimes_ns.get(p)}


def _key(job: Job, environment: Environment, content: Tree) -> str:
    """Hash all that the compiled code depends on. Other packages may come and go."""
    plan = job.plan
    packages = [package.path for package in plan.stack.local_packages if package.build_key]
    setups = [str(Path(package, "setup.py")) for package in packages]
    # Besides itself, a setup.py may use any of the Python files that it names.
    texts = (job.task.locate(path).read_text(errors="replace") for path in content.keys() & setups)
    named = {f"{word}.py" for text in texts for word in re.findall(r"\w+", text)} | {"setup.py"}
    sources = [
        (path, files.hash_of(job.task.locate(path)).hexdigest())
        for path, entry in sorted(content.items())
        if entry.kind == tree.FILE
        and entry.size < _LARGEST_SOURCE_BYTES
        and (Path(path).name in named or not _NOT_COMPILED.search(path))
    ]
    platform = (os.uname().machine, environment.base, environment.python_version, plan.modules)
    stack = (plan.stack.local_packages, plan.stack.toolchain, plan.stack.uv_settings)
    parts = (platform, environment.abi, stack, sorted(plan.variables.items()), sources)
    return files.digest_of(repr(parts).encode())[:20]


def _save(
    job: Job, environment: Environment, written: Tree, libraries: list[str], saved: Path
) -> None:
    products = [path for path, entry in written.items() if entry.kind != tree.FOLDER]
    if not _can_be_reused(job, products):
        return
    with suppress(OSError):  # the saved build is only a cache
        files.remove(saved)
        shutil.copytree(local_packages.site_folder(job), files.private_folder(saved) / "site")
        for number, path in enumerate(products):
            shutil.copy2(job.task.locate(path), saved / str(number), follow_symlinks=False)
        witnesses = [*purges.choose_witnesses(saved), *map(str, range(len(products)))]
        record = {"products": products, "folders": _folders(job, environment)}
        record["witnesses"] = witnesses
        records.write(saved / "ready.json", {**record, "libraries": libraries}, durable=True)


def _can_be_reused(job: Job, products: list[str]) -> bool:
    """Say whether setuptools has compiled binaries, and none of them from a `.py` file."""
    binaries = [job.task.locate(path) for path in products if path.endswith(".so")]
    sources = (binary.with_name(binary.name.partition(".")[0] + ".py") for binary in binaries)
    built = (job.task.work / p.path for p in job.plan.stack.local_packages if p.build_key)
    is_setuptools = all(path.is_file() or (path / "setup.py").exists() for path in built)
    return bool(binaries) and is_setuptools and not any(map(Path.exists, sources))


def _restore(job: Job, environment: Environment, saved: Path) -> list[str]:
    record = records.read_cache(saved / "ready.json")
    moves = list(zip(record["folders"], _folders(job, environment)))
    site = local_packages.site_folder(job)
    shutil.copytree(saved / "site", site, dirs_exist_ok=True)
    for number, path in enumerate(record["products"]):
        target = job.task.make_place(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        files.remove(target)
        if (product := saved / str(number)).is_symlink():
            target.symlink_to(os.readlink(product).replace(*moves[0]))
        else:
            shutil.copy2(product, target)
    # An editable installation names its sources' folder, and a script names its interpreter.
    for file in (*site.glob("__editable__*.p[yt]*"), *site.glob("*/*.json"), *site.glob("bin/*")):
        if b"\0" not in (content := file.read_bytes()):
            for old, new in moves:
                content = content.replace(os.fsencode(old), os.fsencode(new))
            file.write_bytes(content)
    return list(record["libraries"])


def _folders(job: Job, environment: Environment) -> list[str]:
    return [str(job.task.work), str(environment.prefix)]
