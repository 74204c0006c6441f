"""The Python in a notebook."""

import json
import re
from pathlib import Path

from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles


def code_of(path: Path) -> str:
    """Its code cells, without IPython's own lines."""
    name = textfiles.shown(path)
    try:
        notebook = json.loads(textfiles.read_text(path))
        cells = ["".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"]
        language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{name}, line {error.lineno}: this is not a notebook ({error.msg})",
            "look there for the marks of a merge conflict",
        ) from None
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{name} is not a notebook of format 4", "save it from Jupyter") from None
    if not str(language).lower().startswith("python"):
        raise UsageError(f"{name} is in {language}, and ferry runs only Python notebooks")
    return re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", "\n".join(cells))
