"""Finds the modules that Hydra will import for a program, which its configuration files name."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpuferry.plan import textfiles
from gpuferry.plan.needs.reach import Import, Reach

_TARGET = re.compile(r"""(?m)^[^#\n]*\b_target_["']?\s*:\s*["']?([A-Za-z_]\w*(?:\.\w+)+)""")
_USUAL_FOLDERS = ("conf", "config", "configs")


def targets(project: Path, texts: Mapping[Path, str]) -> Iterator[tuple[Import, Reach]]:
    """Yield each `_target_` in the configuration of the files in `texts`.

    Only the main file's targets are sure to be used, since the other files are alternatives.
    """
    for script, text in texts.items():
        if not re.search(r"hydra\.main\(|\binitialize\(", text):
            continue
        main_names = re.findall(r"""config_name\s*=\s*["']([^"']+?)(?:\.ya?ml)?["']""", text)
        named = re.findall(r"""config_path\s*=\s*["']([^"']*)["']""", text)
        folders = [Path(os.path.abspath(script.parent / name)) for name in named]
        folders = folders or [top / n for top in (script.parent, project) for n in _USUAL_FOLDERS]
        for folder in dict.fromkeys(f for f in folders if f.is_relative_to(project)):
            # The script's own folder may hold data, and the copies that earlier runs have left.
            pattern = "*.y*ml" if script.is_relative_to(folder) else "**/*.y*ml"
            for path in filter(Path.is_file, sorted(folder.glob(pattern))):
                is_main = path.relative_to(folder).with_suffix("").as_posix() in main_names
                for target in _TARGET.findall(textfiles.read_text(path)):
                    yield Import(target, path), Reach.SURE if is_main else Reach.MAYBE
