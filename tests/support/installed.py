"""Parts of the packages in scripts/packages/python-data.txt, which lack the dependencies to be imported."""

import ast
import importlib.metadata
import runpy
from pathlib import Path
from types import SimpleNamespace


def installed_file(package, path):
    return Path(importlib.metadata.distribution(package).locate_file(path))


def benchmark_script(path):
    """lmms-eval's code for one benchmark."""
    return SimpleNamespace(**runpy.run_path(installed_file("lmms-eval", f"lmms_eval/tasks/{path}")))


def installed_classes(package, paths, names, members):
    """The named classes with only these members, whose code runs as it is."""
    found = {}
    for path in paths:
        for node in ast.parse(installed_file(package, path).read_text()).body:
            if isinstance(node, ast.ClassDef) and node.name in names:
                node.bases = [base for base in node.bases if base.id in found]
                node.body = [part for part in node.body if name_of(part) in members] or [ast.Pass()]
                exec(f"from __future__ import annotations\n{ast.unparse(node)}", found)
    return found


def name_of(statement):
    return statement.targets[0].id if isinstance(statement, ast.Assign) else getattr(statement, "name", None)
