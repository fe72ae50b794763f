"""Lists the DeepSpeed names that packages use, and what the stand-in does with each.

python -m tests.projects.scan transformers trl    # exits with 1 if a name is unknown
"""

import ast
import importlib.util
import sys
from pathlib import Path

from sharded_optim.integrations.deepspeed.stand_in.importer import MODULES


def names_in(source):
    """Yields the dotted names that the code imports from DeepSpeed, or reaches by attributes."""
    nodes, meanings = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            imported = {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            imported = {a.asname or a.name: a.name for a in node.names}
        else:
            continue
        for alias, name in imported.items():
            if name.partition(".")[0] == "deepspeed":
                meanings |= {"deepspeed": "deepspeed"} if alias == name else {alias: name}
                yield name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if first in meanings and all(map(str.isidentifier, rest)):
                yield ".".join([meanings[first], *rest])


def verdict_on(name):
    module, *parts = name.split(".")
    for part in parts:
        if part in MODULES[module]:
            return "refused" if hasattr(MODULES[module][part], "refusal") else "served"
        if (module := f"{module}.{part}") not in MODULES:
            return "unknown"
    return "served"


def scan(*packages):
    folders = (Path(importlib.util.find_spec(package).origin).parent for package in packages)
    sources = (file.read_bytes() for folder in folders for file in folder.rglob("*.py"))
    users = (s for s in sources if b"import deepspeed" in s or b"from deepspeed" in s)
    return {name: verdict_on(name) for name in sorted({n for s in users for n in names_in(s)})}


if __name__ == "__main__":
    verdicts = scan(*sys.argv[1:])
    print("\n".join(f"{verdict:8} {name}" for name, verdict in verdicts.items()))
    sys.exit("unknown" in verdicts.values())
