"""Imports inside the package point one way, also those within functions."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sharded_optim"
# A module or package may import only those on later lines.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "integrations",
    "quantize run",
    "model",
    "checkpoint compat",
    "bootstrap optimizers",
    "engine",
    "gradients",
    "weights",
    "offload",
    "kernels state",
    "sharding",
    "streams",
    "layout",
    "quant",
    "formats",
    "checksums waits",
    "_torch cores devices gpus migrations options signals versions",
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}


def module_at(parts):
    """The file that holds what a dotted name stands for."""
    path = PACKAGE.joinpath(*parts)
    found = (file for file in (path / "__init__.py", path.with_suffix(".py")) if file.exists())
    return next(found, None) or module_at(parts[:-1])


def imported_by(file):
    folders = file.relative_to(PACKAGE.parent).parent.parts
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            base = [*folders[: len(folders) + 1 - level]] if level else []
            base += node.module.split(".") if getattr(node, "module", None) else []
            for alias in node.names:
                top, *parts = *base, *alias.name.split(".")
                if top == PACKAGE.name:
                    yield module_at(parts)


def top_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


@pytest.fixture(scope="module")
def imports():
    return {file: set(imported_by(file)) - {file} for file in PACKAGE.rglob("*.py")}


def test_the_layers_name_every_module_and_package(imports):
    assert set(map(top_of, imports)) == DEPTH.keys()


def test_imports_go_only_to_lower_layers(imports):
    wrong = [
        f"{file.relative_to(PACKAGE)} imports {target.relative_to(PACKAGE)}"
        for file, targets in imports.items()
        for target in targets
        if top_of(target) != top_of(file) and DEPTH[top_of(target)] <= DEPTH[top_of(file)]
    ]
    assert not wrong


def test_no_modules_import_each_other_within_a_package(imports):
    TopologicalSorter(imports).prepare()  # Raises, and names the cycle.


def private_names_of_torch(file):
    """Those that it imports, or reaches by attributes from one of torch's usual names."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (n for n in names if re.match(r"(torch|dist|nn|D?Tensor)(\.\w+)*\._[^_]", n))


def test_torchs_private_names_lie_in_one_folder():
    found = {file: list(private_names_of_torch(file)) for file in PACKAGE.rglob("*.py")}
    assert {top_of(file) for file, names in found.items() if names} == {"_torch"}


def test_ci_tries_the_oldest_and_the_newest_torch_that_can_be_installed():
    allowed = re.search(
        r'"torch>=2\.(\d+),<2\.(\d+)"', (PACKAGE.parent / "pyproject.toml").read_text()
    )
    tried = re.findall(r"test-torch-2\.(\d+)", (PACKAGE.parent / ".ci/run").read_text())
    assert list(map(int, tried)) == [int(allowed[1]), int(allowed[2]) - 1]
