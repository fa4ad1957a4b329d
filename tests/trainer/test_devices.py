"""The worker under other launchers and on GPUs ends like one CPU rank."""

import pytest
from support.hardware import gpu_count, mpirun, need_gpus, need_mpi
from support.programs import BIN, run
from trainer.jobs import Job, largest_difference, read_csv, save_arrays

WORKER = BIN / "allstep-train"


@pytest.fixture
def job(tmp_path):
    save_arrays(tmp_path / "data", shape=(3, 9, 6))
    keys = {"model.name": "cnn", "model.batch_norm": True, "train.sync_batch_norm": True}
    keys |= {"train.dtype": "float64", "train.batch_size": 7, "train.epochs": 2}
    return Job(tmp_path, {**keys, "train.clip_norm": 1, "optimizer.eps": 1e-4})


def assert_ends_like_one_cpu_rank(job):
    alone = job.twin("alone")
    alone.train(ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9
    assert job.records()[-1] == pytest.approx(alone.records()[-1], abs=1e-9)
    return alone


@pytest.mark.cpu
def test_a_job_goes_on_under_another_launcher_and_backend(job):
    need_mpi()
    output = run(*mpirun(4), WORKER, job.config, "--set", "train.max_steps=3").stdout
    assert "4 ranks on cpu (shm)" in output
    settings = ("--set", "train.max_steps=8", "--set", "distributed.backend=mpi")
    assert "3 ranks on cpu (mpi)" in run(*mpirun(3), WORKER, job.config, *settings).stdout
    assert "from step 8 to step 12" in job.train().stdout
    assert_ends_like_one_cpu_rank(job)


@pytest.mark.cpu
def test_cuda_never_falls_back_to_the_cpu(job):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    for wish in (["train.device=cuda"], ["train.device=auto", "distributed.backend=nccl"]):
        assert "cpu" in job.refusal("train", *wish, env=hidden).lower()
        assert not job.out.exists()
    assert "2 ranks on cpu" in job.train("train.device=auto", env=hidden).stdout


@pytest.mark.parametrize(
    "several",
    [pytest.param(False, marks=pytest.mark.gpu), pytest.param(True, marks=pytest.mark.multi_gpu)],
)
def test_a_job_on_gpus_resumes_and_predicts(job, several):
    need_gpus(2 if several else 1)
    ranks = gpu_count() if several else 1
    output = job.train("train.device=auto", "train.max_steps=4", ranks=ranks).stdout
    assert "on cuda (nccl)" in output
    job.train("train.device=cuda", "distributed.shard=true", ranks=ranks)
    alone = assert_ends_like_one_cpu_rank(job)
    job.run("predict", "train.device=cuda", ranks=ranks)
    alone.run("predict", ranks=1)
    ours, theirs = (read_csv(each.out / "predictions.csv") for each in (job, alone))
    assert [row["class"] for row in ours] == [row["class"] for row in theirs]
