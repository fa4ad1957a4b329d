"""A wheel, installed in an environment of its own outside the checkout."""

import json
import os
import sys
import sysconfig
from pathlib import Path

import pytest
from support.programs import SOURCE, run
from support.projects import cached, one_process_result, sibling_build, write_readme_program
from trainer.jobs import Job, read_csv, save_arrays

CLEAN = {"ALLSTEP_DEVICE": "cpu", "PYTHONPATH": "", "LD_LIBRARY_PATH": ""}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The environment's bin folder. It borrows torch, which takes minutes to install."""
    folder = tmp_path_factory.mktemp("wheel")
    pip = (sys.executable, "-m", "pip")
    with sibling_build("wheel") as build:
        settings = [
            f"--config-settings=build-dir={build}",
            f"--config-settings=cmake.define.ALLSTEP_WERROR={cached('ALLSTEP_WERROR')}",
        ]
        flags = ("--no-build-isolation", "--no-deps", "-w", folder)
        same_compiler = {"CXX": cached("CMAKE_CXX_COMPILER")}
        run(*pip, "wheel", *flags, *settings, SOURCE, env=same_compiler, deadline=800)
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    python = folder / "env" / "bin" / "python"
    run(*pip, "--python", python, "install", "--no-deps", next(folder.glob("allstep-*.whl")))
    (packages,) = (folder / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("platlib"))
    return python.parent


def test_the_readme_loop_equals_one_process(programs, tmp_path):
    script = write_readme_program(tmp_path, "python")
    printed = run(programs / "allstep", "run", "-n", 2, script, env=CLEAN, cwd=tmp_path).stdout
    assert float(printed) == pytest.approx(one_process_result(), rel=1e-9)


def test_torch_finds_the_backend_without_an_import_of_allstep(programs):
    script = (
        "import torch.distributed as dist\n"
        "dist.init_process_group('allstep', store=dist.HashStore(), rank=0, world_size=1)\n"
        "dist.barrier()\n"
        "print(dist.get_backend())"
    )
    assert run(programs / "python", "-c", script, env=CLEAN).stdout == "allstep\n"


def test_spawn_finds_the_packages_own_launcher(programs, tmp_path):
    script = "import allstep; print(allstep.spawn(lambda group: (group.rank, group.size), 2))"
    env = {**CLEAN, "PATH": str(tmp_path)}
    printed = run(programs / "python", "-c", script, env=env, cwd=tmp_path).stdout
    assert printed == "[(0, 2), (1, 2)]\n"


def test_the_command_trains_the_demo_job(programs, tmp_path):
    (package,) = programs.parent.glob("lib/*/site-packages/allstep")
    assert (package / "_core.pyi").exists() and (package / "py.typed").exists()
    config = package / "share" / "allstep" / "configs" / "fashion-mnist.toml"
    command = (programs / "allstep", "train", config, "-n", 2, "--set", "output.dir=out")
    run(*command, env=CLEAN, cwd=tmp_path, deadline=300)
    lines = Path(tmp_path / "out" / "metrics.jsonl").read_text().splitlines()
    last = [line for line in map(json.loads, lines) if line["event"] == "eval"][-1]
    assert last["samples"] == 10_000
    assert last["accuracy"] >= 0.86


def test_the_command_trains_and_evaluates_a_python_model(programs, tmp_path):
    save_arrays(tmp_path / "data")
    keys = {"model.name": None, "model.python": "torch.nn:Linear", "optimizer.lr": 0.1}
    keys |= {"model.arguments.in_features": 6, "model.arguments.out_features": 3}
    job = Job(tmp_path, {**keys, "train.max_steps": 30, "train.device": "cpu"})
    # The package's own Python must be found, though its environment is not active.
    env = {**CLEAN, "PATH": os.defpath, "VIRTUAL_ENV": "", "ALLSTEP_PYTHON": ""}
    run(programs / "allstep", "train", job.config, "-n", 2, env=env, cwd=tmp_path)
    printed = run(programs / "allstep-train", "--command", "eval", job.config, env=env).stdout
    assert json.loads(printed)["accuracy"] == job.records("eval")[-1]["accuracy"] > 0.6


def test_the_command_makes_a_job_of_a_table_and_predicts_with_it(programs, tmp_path):
    rows = "".join(f"{size};{'small' if size < 20 else 'large'}\n" for size in range(40))
    (tmp_path / "sizes.csv").write_text("size;name\n" + rows)
    (tmp_path / "new.jsonl").write_text('{"size": 2}\n{"size": 37.5}\n')
    env = {**CLEAN, "PATH": os.defpath, "VIRTUAL_ENV": "", "ALLSTEP_PYTHON": ""}
    for words in (
        "init --kind table sizes.csv",
        "train job.toml -n 1",
        "predict job.toml -n 1 --input new.jsonl --output names.csv",
    ):
        run(programs / "allstep", *words.split(), env=env, cwd=tmp_path)
    assert [row["class"] for row in read_csv(tmp_path / "names.csv")] == ["small", "large"]
