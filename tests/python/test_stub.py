"""_core.pyi against the binding, whose signatures pybind11 writes into its docstrings."""

import ast
import re

from allstep import _core
from support.programs import SOURCE

STUB = ast.parse((SOURCE / "python" / "allstep" / "_core.pyi").read_text())


def declared(scope):
    """The names that a module or class of the stub declares, each with its nodes."""
    names = {}
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.setdefault(node.name, []).append(node)
        elif isinstance(node, ast.AnnAssign):
            names.setdefault(node.target.id, []).append(node)
    return names


def pairs(scope=STUB, bound=_core):
    yield declared(scope), bound
    for node in scope.body:
        kind = getattr(bound, node.name, None) if isinstance(node, ast.ClassDef) else None
        # An exception's fields belong to its instances.
        if kind is not None and not issubclass(kind, Exception):
            yield from pairs(node, kind)


def is_bound(name, value):
    """False for what Python and pybind11 add, and for the callbacks that the package has set."""
    is_callback = str(getattr(value, "__module__", "")).startswith("allstep._dist")
    return not is_callback and not name.startswith(("__", "_pybind11"))


def test_both_have_the_same_names():
    missing, undeclared = [], []
    for names, bound in pairs():
        missing += [f"{bound.__name__}.{name}" for name in names if not hasattr(bound, name)]
        own = [name for name, value in vars(bound).items() if is_bound(name, value)]
        undeclared += [f"{bound.__name__}.{name}" for name in own if name not in names]
    assert (missing, undeclared) == ([], [])


def named_arguments(arguments):
    return [arg.arg for arg in arguments.posonlyargs + arguments.args + arguments.kwonlyargs]


def test_both_name_the_arguments_alike():
    compared, different = 0, []
    for names, bound in pairs():
        for name, nodes in names.items():
            doc = getattr(getattr(bound, name, None), "__doc__", None) or ""
            signatures = re.findall(rf"^(?:\d+\. )?{name}\((.*)\) ->", doc, re.MULTILINE)
            in_binding = {word for line in signatures for word in re.findall(r"(\w+): ", line)}
            if not signatures or "arg0" in in_binding or not isinstance(nodes[0], ast.FunctionDef):
                continue
            in_stub = {name for node in nodes for name in named_arguments(node.args)}
            compared += 1
            if in_stub - {"self"} != in_binding - {"self"}:
                different.append((bound.__name__, name, in_stub ^ in_binding))
    assert compared > 50
    assert different == []
