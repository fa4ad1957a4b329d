"""The ranks agree on their config, and its switches reach LibTorch."""

import shutil

import pytest
from support.programs import ALLSTEP, BIN, run
from trainer.jobs import PROBE, Job, probe_job, save_arrays


def with_settings(worker, job, *settings, ranks=2, **options):
    """A setting may hold ${local_rank}."""
    words = [word for setting in settings for word in ("--set", setting)]
    return run(ALLSTEP, "run", "-n", ranks, worker, job.config, *words, **options)


def test_each_key_that_differs_is_named_with_ranks_and_values(tmp_path):
    save_arrays(tmp_path / "data")
    job = Job(tmp_path)
    job.twin("odd", {"optimizer.lr": 0.5, "train.max_steps": 3, "model.init": "start"})
    script = f'[ $RANK = 1 ] && set odd.toml; exec {BIN / "allstep-train"} "$1"'
    command = (ALLSTEP, "run", "-n", 3, "sh", "-c", script, "sh", job.config)
    message = run(*command, expect=2, cwd=tmp_path).stderr
    assert "optimizer.lr is 0.001 on ranks 0, 2; 0.5 on rank 1\n" in message
    assert "train.max_steps is unset on ranks 0, 2; 3 on rank 1\n" in message
    assert "model.init is unset on ranks 0, 2; set on rank 1\n" in message
    assert "output.dir" not in message and not job.out.exists()


def test_what_describes_a_host_may_differ(tmp_path):
    save_arrays(tmp_path / "data0")
    shutil.copytree(tmp_path / "data0", tmp_path / "data1")
    job = Job(tmp_path, {"model.hidden": [4]})
    own = ("data.path=data${local_rank}", "data.threads=${local_rank}")
    own += ("distributed.timeout=10${local_rank}",)
    with_settings(BIN / "allstep-train", job, *own, cwd=tmp_path)
    assert job.records()[-1]["step"] == 1


def test_a_tasks_paths_may_differ_but_not_its_other_keys(tmp_path):
    job = probe_job(tmp_path)
    message = with_settings(PROBE, job, "task.scale=1${local_rank}", expect=2).stderr
    assert "task.scale is 10 on rank 0; 11 on rank 1" in message
    with_settings(PROBE, job, "task.folder=copy${local_rank}")
    resumed = with_settings(PROBE, job, "task.folder=copy${local_rank}", "train.epochs=2")
    assert "extending" in resumed.stdout


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ((), (0, 0, 0, 0)),
        (("train.tf32=true", "train.deterministic=true"), (1, 1, 0, 1)),
        (("train.cudnn_benchmark=true",), (0, 0, 1, 0)),
    ],
)
def test_float32_is_float32_unless_a_key_says_otherwise(tmp_path, settings, expected):
    job = probe_job(tmp_path)
    job.train(*settings, ranks=1)
    names = ("tf32_convolutions", "tf32_products", "benchmark", "deterministic")
    assert tuple(job.records()[0][name] for name in names) == expected


def test_a_benchmark_cannot_be_deterministic(tmp_path):
    settings = ("train.cudnn_benchmark=true", "train.deterministic=true")
    assert "train.deterministic" in probe_job(tmp_path).refusal("train", *settings, ranks=1)
