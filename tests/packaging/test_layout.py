"""The shape of the source tree, and of what is installed."""

import re

import pytest
from support.programs import BUILD, SOURCE, run

# From the top down. A folder includes only those after it.
LAYERS = ["python", "trainer", "runtime", "launcher", "collectives", "common"]
WITHOUT_TORCH = LAYERS[LAYERS.index("launcher") :]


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
