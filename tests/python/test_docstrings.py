"""Every public name has a docstring that explains its arguments, as help() shows it."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys

import allstep
import pytest
from allstep._trainer.task import Settings
from support.programs import SOURCE, run

STUB = ast.parse((SOURCE / "python" / "allstep" / "_core.pyi").read_text())
SUBMODULES = [it.name for it in pkgutil.iter_modules(allstep.__path__) if it.name[0] != "_"]
MODULES = ["allstep", *(f"allstep.{name}" for name in SUBMODULES)]


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "allstep"


def declaration(*path):
    node = STUB
    for name in path:
        node = next((it for it in node.body if getattr(it, "name", None) == name), None)
    return node


def parameters(owner, name):
    """Of a function or a method. Those of the binding are read from the stub."""
    value = inspect.unwrap(getattr(owner, name))
    if inspect.isfunction(value) or inspect.ismethod(value):
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        found = inspect.signature(value).parameters.values()
        names = [stars.get(it.kind, "") + it.name for it in found]
    elif node := declaration(*([owner.__name__] if inspect.isclass(owner) else []), name):
        args = node.args
        names = [it.arg for it in args.posonlyargs + args.args + args.kwonlyargs]
        names += [star + it.arg for star, it in (("*", args.vararg), ("**", args.kwarg)) if it]
    else:
        assert name == "__init__", f"_core.pyi lacks {name}"
        names = []
    return {it for it in names if it != "self" and not it.lstrip("*").startswith("_")}


def prose(value):
    """The docstring, less the signature with which pybind11 begins it."""
    return re.sub(r"\A\w+\(.*\) -> .*", "", inspect.getdoc(value) or "").strip()


def explained(text):
    section = re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE)
    return set(re.findall(r"^    (\**\w+): \S+ \S+", section[1] if section else "", re.MULTILINE))


def faults(title, text, arguments):
    if not text:
        yield f"{title} has no docstring"
    elif missing := arguments - explained(text):
        yield f"{title} does not explain {sorted(missing)}"
    elif stale := explained(text) - arguments:
        yield f"{title} explains {sorted(stale)}, which it does not take"


def faults_of_member(kind, owner, name):
    title, value = f"{kind.__name__}.{name}", getattr(kind, name)
    if isinstance(value, property):
        yield from faults(title, prose(value), set())
    elif inspect.isroutine(value) and value.__doc__ is not None:
        yield from faults(title, prose(value), parameters(owner, name))
    elif inspect.isroutine(value):
        # An override shows the docstring of its framework, which also has its *args and **kwargs.
        inherited = inspect.getdoc(value) or ""
        described = re.findall(r"^ *(\w+)(?: \(|:)", inherited, re.MULTILINE)
        named = {it for it in parameters(owner, name) if it[0] != "*"}
        if not inherited or named - set(described):
            yield f"{title} has no docstring of its own, and inherits none with its arguments"


def faults_of_class(kind):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    maker = next((base for base in ours if "__init__" in vars(base)), None)
    yield from faults(
        kind.__name__,
        inspect.cleandoc(kind.__doc__ or ""),
        parameters(maker, "__init__") if maker else set(),
    )
    owners = {name: base for base in reversed(ours) for name in vars(base) if name[0] != "_"}
    for name, owner in owners.items():
        yield from faults_of_member(kind, owner, name)


def faults_of_module(module):
    yield from faults(module.__name__, module.__doc__, set())
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from faults_of_class(value)
        elif callable(value):
            yield from faults(name, prose(value), parameters(module, name))


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_explains_its_arguments(name):
    found = list(faults_of_module(importlib.import_module(name)))
    assert not found, "\n".join(found)


def test_the_settings_of_a_task_explain_their_arguments():
    members = [name for name in vars(Settings) if name[0] != "_"]
    assert members
    assert [it for name in members for it in faults_of_member(Settings, Settings, name)] == []


def test_what_is_left_out_is_found():
    class Sample:
        """A class.

        Args:
            gone: An argument that was removed.
        """

        __module__ = "allstep.sample"

        def bare(self): ...

        def partly(self, first, *rest):
            """A method.

            Args:
                first: The only one that is explained.
            """

    assert list(faults_of_class(Sample)) == [
        "Sample explains ['gone'], which it does not take",
        "Sample.bare has no docstring of its own, and inherits none with its arguments",
        "Sample.partly does not explain ['*rest']",
    ]


def documented(scope=STUB, owner=allstep._core):
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            yield getattr(owner, node.name), ast.get_docstring(node)
        if isinstance(node, ast.ClassDef):
            yield from documented(node, getattr(owner, node.name))


def test_the_binding_shows_the_text_of_the_stub_and_no_other():
    pairs = list(documented())
    assert len(pairs) > 50
    assert [text for bound, text in pairs if prose(bound) != text] == []


def test_the_site_has_every_public_name_and_the_files_that_it_links_to(tmp_path):
    run(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=SOURCE)
    pages = "".join(page.read_text() for page in tmp_path.glob("reference*.html"))
    names = [f"{it}.{name}" for it in MODULES for name in importlib.import_module(it).__all__]
    names += ["allstep.Group.all_reduce", "allstep.Replica.skip"]  # From the stub.
    assert [it for it in names if f'id="{it}"' not in pages] == ["allstep.__version__"]
    link = "repository/examples/python/captions.py.html"
    assert f'href="{link}"' in (tmp_path / "tutorial.html").read_text()
    assert "Captioner" in (tmp_path / link).read_text()
