"""The shape of the source tree, and of what is installed."""

import ast
import re

import pytest
from support.programs import BUILD, SOURCE, run

# From the top down. A folder includes only those after it.
LAYERS = ["python", "trainer", "runtime", "launcher", "collectives", "common"]
WITHOUT_TORCH = LAYERS[LAYERS.index("launcher") :]
# From the bottom up. A folder uses only itself and those of earlier rows.
RUNTIME_LEVELS = [
    ["base"],
    ["kernels", "comm"],
    ["bootstrap", "objects"],
    ["context", "checkpoint", "verify"],
    ["reducer", "nn", "data", "loss"],
    ["replica"],
    ["optim"],
    ["elastic"],
    ["api"],
]
PYTHON_LEVELS = [
    ["_core"],
    ["_util"],
    ["_dist"],
    ["_nn", "_data"],
    ["_replica"],
    ["_optim", "_verify"],
    ["_checkpoint"],
    ["_trainer", "_integrations"],
    ["lightning", "pytorch_lightning", "accelerate"],
    ["transformers"],
    ["__init__"],
]


def includes(folder):
    for file in sorted((SOURCE / folder).rglob("*")):
        if file.suffix in (".cpp", ".h"):
            for header in re.findall(r'^#include [<"](.*)[>"]', file.read_text(), re.MULTILINE):
                yield file.relative_to(SOURCE), header


def owner(header):
    """The top folder that holds a header, or None if it is not ours."""
    if (SOURCE / header).is_file():
        return header.split("/")[0]
    return next((name for name in LAYERS if (SOURCE / name / "include" / header).is_file()), None)


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_point_only_down(layer):
    allowed = [None, *LAYERS[LAYERS.index(layer) :]]
    found = list(includes(layer))
    assert any(owner(header) == layer for _, header in found)
    assert [(f, h) for f, h in found if owner(h) not in allowed or ".." in h] == []


@pytest.mark.parametrize("layer", WITHOUT_TORCH)
def test_the_lower_folders_need_no_libtorch(layer):
    assert [(f, h) for f, h in includes(layer) if h.startswith(("ATen/", "c10/", "torch/"))] == []


def test_the_launcher_needs_no_collectives():
    assert [(f, h) for f, h in includes("launcher") if owner(h) == "collectives"] == []


def against_the_levels(uses, levels):
    """Those of the (file, its part, the part that it uses) that do not point down."""
    level = {part: number for number, parts in enumerate(levels) for part in parts}
    assert len(uses) > len(level)
    return [use for use in uses if use[1] != use[2] and level[use[2]] >= level[use[1]]]


def test_the_runtime_includes_only_lower_levels():
    uses = [
        (file, file.parts[1], header.split("/")[1])
        for file, header in includes("runtime")
        if header.startswith("runtime/")
    ]
    assert against_the_levels(uses, RUNTIME_LEVELS) == []


@pytest.mark.parametrize("layer", ["trainer", "python"])
def test_the_upper_folders_use_one_private_header_of_the_runtime(layer):
    used = {header for _, header in includes(layer) if header.startswith("runtime/")}
    assert used == {"runtime/api/internal.h"}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("allstep."))


def test_the_python_package_imports_only_lower_levels():
    package = SOURCE / "python" / "allstep"
    uses = [
        (file, file.relative_to(package).parts[0].removesuffix(".py"), part)
        for file in sorted(package.rglob("*.py"))
        for part in imported_parts(file)
    ]
    assert against_the_levels(uses, PYTHON_LEVELS) == []


def test_the_runtime_has_no_loose_file():
    assert [f.name for f in (SOURCE / "runtime").iterdir() if f.is_file()] == ["CMakeLists.txt"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", prefix)
    return [file for file in prefix.rglob("*") if file.is_file()]


def test_few_detail_headers_are_installed(installed):
    details = [file.name for file in installed if file.parent.name == "detail"]
    assert 0 < len(details) <= 6, details


def test_nothing_of_the_standin_is_installed(installed):
    assert [file for file in installed if "standin" in file.name] == []
    code = [file for file in installed if file.suffix != ".md"]
    contents = {file: file.read_bytes().replace(bytes(SOURCE), b"") for file in code}
    assert [file for file in code if re.search(b"standin(?!g)", contents[file])] == []
