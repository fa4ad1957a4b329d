"""The ways in which a C++ project gets allstep."""

import os
import tarfile
from pathlib import Path

import pytest
from support.programs import BUILD, SOURCE, run
from support.projects import cached, one_process_result, sibling_build, write_readme_program

CONSUMER = Path(__file__).with_name("consumer")
CPU = {"ALLSTEP_DEVICE": "cpu"}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """The CPack archive, unpacked somewhere else."""
    folder = tmp_path_factory.mktemp("moved tree")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder / "packed", cwd=folder)
    with tarfile.open(next((folder / "packed").glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("allstep-*"))


def build(source, folder, *options, targets=()):
    run("cmake", "-G", "Ninja", "-S", source, "-B", folder, *options)
    run("ninja", "-C", folder, f"-j{len(os.sched_getaffinity(0))}", *targets, deadline=800)


def test_the_tree_names_nothing_in_the_build_or_source_folder_but_torch(tree):
    packages = str(Path(cached("LibTorch_CPU_LIBRARY")).parents[2])
    for file in (tree / "lib" / "cmake").rglob("*.cmake"):
        assert str(SOURCE) not in file.read_text().replace(packages, ""), file
    for file in [*(tree / "bin").iterdir(), *(tree / "lib").glob("*.so")]:
        paths = run("readelf", "-d", file).stdout.replace(packages, "")
        assert str(SOURCE) not in paths and str(BUILD) not in paths, file
        assert "not found" not in run("ldd", file).stdout.replace("libcuda.so.1 => not found", "")
    assert not list(tree.rglob("*emulator*"))


def test_the_readme_loop_builds_against_the_tree_and_equals_one_process(tree, tmp_path):
    main = write_readme_program(tmp_path, "cpp")
    build(CONSUMER, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tree}", f"-DMAIN={main}")
    program = tmp_path / "build" / "train"
    assert f"{BUILD}/" not in run("ldd", program).stdout
    assert f"{BUILD}/" not in (tmp_path / "build" / "build.ninja").read_text()
    printed = run(tree / "bin" / "allstep", "run", "-n", 2, program, env=CPU).stdout
    assert float(printed) == pytest.approx(one_process_result(), rel=1e-9)


def test_the_custom_task_is_a_project_of_its_own(tree, tmp_path):
    example = SOURCE / "examples" / "custom_task"
    build(example, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tree}")
    settings = [f"task.program={tmp_path}/build/custom_task", f"output.dir={tmp_path}/out"]
    flags = [f"--set={setting}" for setting in (*settings, "train.max_steps=5")]
    run(tree / "bin" / "allstep", "train", example / "job.toml", "-n", 2, *flags, env=CPU)
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_the_installed_configs_are_valid(tree):
    config = tree / "share" / "allstep" / "configs" / "fashion-mnist.toml"
    assert "60" in run(tree / "bin" / "allstep", "check", config, env=CPU).stdout


def test_fetch_content(tmp_path):
    """It calls add_subdirectory, so this covers both."""
    main = tmp_path / "main.cpp"
    main.write_text(
        "#include <allstep/group.h>\n"
        "int main() { return allstep::Group::from_environment().size() == 2 ? 0 : 1; }\n"
    )
    options = [
        f"-DALLSTEP_SOURCE={SOURCE}",
        f"-DMAIN={main}",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG",
        *(f"-D{name}={cached(name)}" for name in ("ALLSTEP_PYTHON", "ALLSTEP_WERROR")),
    ]
    folder = tmp_path / "build"
    with sibling_build("fetched") as fetched:
        build(
            CONSUMER, folder, *options, f"-DALLSTEP_BUILD={fetched}", targets=["train", "allstep"]
        )
        run(fetched / "bin" / "allstep", "run", "-n", 2, folder / "train", env=CPU)


def test_the_launcher_builds_alone(tmp_path):
    options = ["-DALLSTEP_LAUNCHER_ONLY=ON", f"-DALLSTEP_WERROR={cached('ALLSTEP_WERROR')}"]
    with sibling_build("launcher") as folder:
        build(SOURCE, folder, *options, f"-DCMAKE_INSTALL_PREFIX={tmp_path}", targets=["install"])
        assert "torch" not in (folder / "compile_commands.json").read_text().lower()
    printed = run(tmp_path / "bin" / "allstep", "run", "-n", 2, "printenv", "RANK").stdout
    assert sorted(printed.split()) == ["0", "1"]
