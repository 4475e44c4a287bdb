"""The package layout: the order of the packages, no import cycles, and the libraries that each may import."""

import ast
from graphlib import TopologicalSorter

from helpers import REPO_ROOT

# Each package imports only those before it.
PACKAGES = """
utils prediction_options readers storage preprocessing artifacts batching networks objectives inference serving deploy
optim data models evaluation training config workflows api sklearn cli __main__
""".split()  # noqa: SIM905
PACKAGES_WITH_LIGHTNING = {"data", "models", "training", "config", "workflows"}
PACKAGES_WITHOUT_TORCH = {"prediction_options", "readers", "storage", "preprocessing", "cli"}
MODULES = {
    ".".join(path.relative_to(REPO_ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in sorted((REPO_ROOT / "zoo").rglob("*.py"))
}


def iter_imported_names(module):
    """Yield every dotted name that `module` imports, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def get_imported_modules(module):
    """Return the zoo modules that `module` imports, without the root package, which only re-exports."""
    names = (name if name in MODULES else name.rpartition(".")[0] for name in iter_imported_names(module))
    return {name for name in names if name.startswith("zoo.")}


def get_package(module):
    package = module.split(".")[1]
    return "utils" if package == "errors" else package  # top-level because it is public


def test_there_are_at_most_six_top_level_modules():
    assert len(list((REPO_ROOT / "zoo").glob("*.py"))) <= 6


def test_there_are_no_import_cycles():
    graph = {module: get_imported_modules(module) for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)  # a cycle raises CycleError


def test_each_package_imports_only_lower_packages():
    violations = [
        (module, imported)
        for module in MODULES.keys() - {"zoo"}
        for imported in get_imported_modules(module)
        if PACKAGES.index(get_package(imported)) > PACKAGES.index(get_package(module))
    ]
    assert violations == []


def test_lower_packages_import_neither_lightning_nor_torch():
    for module in MODULES.keys() - {"zoo"}:
        libraries = {name.partition(".")[0] for name in iter_imported_names(module)}
        assert get_package(module) in PACKAGES_WITH_LIGHTNING or "lightning" not in libraries, module
        assert get_package(module) not in PACKAGES_WITHOUT_TORCH or "torch" not in libraries, module


def test_only_compat_uses_private_names_of_other_libraries():
    allowed = {"_exit", "_replace", "_repr_html_"}
    for node in (node for tree in MODULES.values() for node in ast.walk(tree)):  # zoo's own private names
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            allowed.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            allowed.add(node.attr)
    for module in MODULES.keys() - {"zoo.utils.compat"}:
        used = {node.attr for node in ast.walk(MODULES[module]) if isinstance(node, ast.Attribute)}
        used |= {word for name in iter_imported_names(module) for word in name.split(".")}
        assert {name for name in used if name[0] == "_" and name[1] != "_"} <= allowed, module
