"""Adds the framework that a list of requirements leaves out.

Many projects tell their users to install the framework for their own CUDA first, and the list
after it. Ferry does that first step for the user, so it has to add the framework.
"""

import re
from collections.abc import Sequence

from gpuferry.plan.needs.model import Needs
from gpuferry.plan.spec import Spec

# By import name, a pattern for the requirements that provide it, also as another build, a wheel
# or a repository.
_PROVIDED_BY = {
    "torch": r"(py)?torch(-nightly)?",
    "torchvision": r"torchvision",
    "torchaudio": r"torchaudio",
    "tensorflow": r"((intel|nvidia)[-_])?tensorflow([-_](cpu|gpu|rocm|aarch64))?|tf[-_]nightly\S*",
    "jax": r"jax",
}


def add_frameworks(needs: Needs, spec: Spec) -> Needs:
    """Require the frameworks that the program is sure to import, if its list names none."""
    # A lock and a script's own block are complete by design, and inference has seen the imports.
    is_hand_written = needs.source.endswith((".txt", ".toml", ".yml", ".yaml", "Pipfile"))
    if not is_hand_written or any(_provides(needs.requirements, name) for name in _PROVIDED_BY):
        return needs
    from gpuferry.plan.needs import imports

    own = [spec.project / path for package in needs.local_packages for path in package.import_paths]
    sure = imports.surely_imported(spec.project, spec.project / spec.folder, spec.program, own)
    added = [n for n in _PROVIDED_BY if n in sure and not _provides(spec.options.with_, n)]
    if not added:
        return needs
    return needs._replace(
        source=f"{needs.source} and the imports", requirements=[*needs.requirements, *added]
    )


def _provides(lines: Sequence[str], name: str) -> bool:
    pattern = rf"(?i)(^|/)({_PROVIDED_BY[name]})(?!\w|[-.](?!git\b)[a-z])"
    return any(re.search(pattern, line) for line in lines)
