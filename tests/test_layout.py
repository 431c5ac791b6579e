"""The package's imports run one way."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from helpers import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "adanec_plugin").rglob("*.py")
}


def list_imports(module):
    """Anywhere in the file: in functions, for type checking, or named in a string."""
    names = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names |= {
                full if {full := f"{base}.{x.name}", f"{full}.__init__"} & SOURCES.keys() else base
                for x in node.names
            }
        elif isinstance(node, ast.Constant) and str(node.value).startswith("adanec_plugin."):
            names.add(node.value)
    return {actual for name in names for actual in (name, f"{name}.__init__") if actual in SOURCES} - {module}


def test_no_cycle_among_files_or_among_packages():
    files = {module: list_imports(module) for module in SOURCES}
    packages = {module.split(".")[1]: set() for module in SOURCES}
    for module, others in files.items():
        packages[module.split(".")[1]] |= {other.split(".")[1] for other in others} - {module.split(".")[1]}
    assert len(list(TopologicalSorter(files).static_order())) == len(SOURCES)
    assert len(list(TopologicalSorter(packages).static_order())) == len(packages)
    assert not packages["inference"] & {"training", "runs", "losses", "basicsr_compat"}
    assert "inference" not in packages["runs"] | packages["weights"] and "models" not in packages["inference"]
