"""Recognises code for TensorFlow 1, which fails on TensorFlow 2 only once the job has started."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuferry.core.system.errors import UsageError
from gpuferry.plan import textfiles
from gpuferry.plan.needs.model import Needs
from gpuferry.plan.program import MODULE, notebook_code
from gpuferry.plan.spec import Spec

# Common names that TensorFlow 1.15 has and no release of TensorFlow 2 does.
_ONLY_IN_1 = (
    r"tensorflow\.(contrib|flags|app|logging|gfile|layers|python_io|Session|InteractiveSession"
    r"|ConfigProto|GPUOptions|GraphDef|GraphKeys|placeholder|placeholder_with_default|get_variable"
    r"|variable_scope|get_default_graph|reset_default_graph|global_variables_initializer"
    r"|trainable_variables|set_random_seed|random_normal|random_uniform|truncated_normal"
    r"|enable_eager_execution|examples\.tutorials|summary\.(?:FileWriter|merge_all)"
    r"|train\.(?:Saver|MonitoredTrainingSession|(?:Adam|GradientDescent|Momentum)Optimizer))\b"
)
# Code that uses these runs on TensorFlow 2, so any TensorFlow 1 names in it are dead code.
_SIGNS_OF_2 = (
    r"tensorflow\.(function|compat\.v2|random\.set_seed|summary\.create_file_writer|optimizers"
    r"|config\.list_physical_devices|data\.AUTOTUNE|compat\.v1\.disable_(v2_behavior|eager_\w+))\b"
)
_TESTS_VERSION = re.compile(r"(?i)version|hasattr|tf_?v?[12]")
_OTHER_BUILD = re.compile(r"(?i)(nvidia|intel)[-_]tensorflow|tf[-_]nightly|tensorflow[-_]rocm")
_REQUIREMENT = re.compile(r"tensorflow([-_][cg]pu)?(?![\w.-])", re.IGNORECASE)


def recognise(needs: Needs, spec: Spec) -> Needs:
    """Record where the job's code uses TensorFlow 1, and require TensorFlow if nothing does."""
    folder = spec.project / spec.folder
    scripts = spec.program.python_scripts(spec.project, folder)
    if spec.program.kind == MODULE:
        module = folder.joinpath(*spec.program.words[0].split("."))
        scripts = [*filter(Path.is_file, [module / "__main__.py", Path(f"{module}.py")])]
    listed = (*needs.requirements, *spec.options.with_)
    if any(map(_OTHER_BUILD.match, listed)):
        return needs
    is_required = any(map(_REQUIREMENT.match, listed))
    # Reading the modules is slow, so skip it for a job with no sign of TensorFlow.
    if not is_required and not any("tensorflow" in textfiles.read_text(s) for s in scripts):
        return needs
    from gpuferry.plan.needs import imports

    own = [spec.project / path for package in needs.local_packages for path in package.import_paths]
    paths, _ = imports.reached_from(spec.project, scripts, [folder, *own, spec.project])
    if not (found := first_use((path.name, _code_of(path)) for path in paths)):
        return needs
    requirements = needs.requirements if is_required else [*needs.requirements, "tensorflow"]
    return needs._replace(requirements=requirements, tensorflow_1=found)


def first_use(texts: Iterable[tuple[str, str]]) -> str | None:
    """Return a use of TensorFlow 1 in the named texts, as `model.py uses tf.contrib`, or None."""
    uses = [
        (file, name) for file, text in texts if "tensorflow" in text for name in _names_in(text)
    ]
    if any(re.match(_SIGNS_OF_2, name) for _, name in uses):
        return None
    found = ((file, re.match(_ONLY_IN_1, name)) for file, name in uses)
    return next((f"{file} uses tf.{match[1]}" for file, match in found if match), None)


def _code_of(path: Path) -> str:
    try:
        return notebook_code(path) if path.suffix == ".ipynb" else textfiles.read_text(path)
    except UsageError:  # a broken notebook that is in the folder but is not the program
        return ""


def _names_in(text: str) -> Iterator[str]:
    """Yield the full dotted names that the code takes from what it imports at its top level."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
    except (SyntaxError, ValueError):
        return
    meanings: dict[str, str] = {}
    for statement in module.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                yield prefix + alias.name
                bound = alias.name if alias.asname else alias.name.partition(".")[0]
                meanings[alias.asname or bound] = prefix + bound
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):  # tf = tf.compat.v1
            meanings.pop(node.id, None)
        elif isinstance(node, ast.alias) and node.asname and "tensorflow.compat" in node.name:
            meanings[node.asname] = node.name  # even if only under a condition
    for attribute in _unguarded_attributes(module):
        first, _, rest = ast.unparse(attribute).partition(".")
        if first in meanings:
            yield f"{meanings[first]}.{rest}"


def _unguarded_attributes(module: ast.AST) -> Iterator[ast.Attribute]:
    """Yield each dotted name, except where the code is prepared for another TensorFlow."""
    pending = [module]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Attribute) and _is_dotted_name(node):
            yield node
        elif not _is_guard(node):
            pending += reversed([*ast.iter_child_nodes(node)])


def _is_dotted_name(node: ast.expr) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name)


def _is_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        caught = (ast.unparse(h.type) if h.type else "Exception" for h in node.handlers)
        return any(re.search(r"\b(AttributeError|ImportError|Exception)\b", c) for c in caught)
    if isinstance(node, ast.If | ast.IfExp):
        return bool(_TESTS_VERSION.search(ast.unparse(node.test)))
    return False
