"""Gives the binding the docstrings of _core.pyi, where editors and the reference read them too."""

import ast
from pathlib import Path

from allstep import _core


def _attach(scope: ast.Module | ast.ClassDef, owner: object) -> None:
    for node in scope.body:
        if not isinstance(node, ast.ClassDef | ast.FunctionDef):
            continue
        if text := ast.get_docstring(node):
            bound = getattr(owner, node.name)
            if isinstance(bound, type | property):
                bound.__doc__ = text
            else:
                _core.append_docstring(bound, text)
        if isinstance(node, ast.ClassDef):
            _attach(node, getattr(owner, node.name))


def attach() -> None:
    stub = Path(__file__).parents[1] / "_core.pyi"
    _attach(ast.parse(stub.read_bytes()), _core)
