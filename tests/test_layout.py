"""The shape of the source. import-linter holds the order of the packages."""

import ast
from pathlib import Path

import networkx

import fuser

ROOT = Path(fuser.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
OF_LIBRARIES = {"_replace", "_C", "_is_view"}  # of named tuples and torch; ours have namesakes
TREES = {module: ast.parse(path.read_text()) for module, path in FILES.items()}


def imports(tree):
    """Also those inside functions and under TYPE_CHECKING, as (module, name or None)."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in TREES else (node.module, alias.name)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in OF_LIBRARIES


def package_of(module):
    return module.split(".")[:2]


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def test_no_modules_import_each_other_in_a_circle():
    edges = [(a, b) for a, tree in TREES.items() for b, _ in imports(tree) if b in TREES]
    assert len(edges) > len(TREES)
    parts = networkx.strongly_connected_components(networkx.DiGraph(edges))
    assert [part for part in parts if len(part) > 1] == []


def test_no_package_reads_the_underscore_names_of_another():
    homes = {}
    for module, tree in TREES.items():
        for name in filter(is_private, defined_names(tree)):
            homes.setdefault(name, []).append(package_of(module))
    reads = {
        (module, node.attr)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
    }
    reads |= {(module, name) for module, tree in TREES.items() for _, name in imports(tree)}
    foreign = {(m, name) for m, name in reads if name in homes and package_of(m) not in homes[name]}
    assert len(homes) > 100 and foreign == set()
