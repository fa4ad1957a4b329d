"""A config-file job reaches one PyTorch process's weights, whatever starts it and wherever."""

import sys

import pytest
from support.hardware import gpu_count, mpirun, need_gpus, need_mpi, sharing_a_gpu
from support.namespaces import SUBNET, cluster
from support.programs import ALLSTEP, BIN, run
from trainer.jobs import Job, largest_difference, save_arrays

WORKER = BIN / "allstep-train"
EPOCHS, BATCH, HIDDEN, SEED = 3, 7, 4096, 5
KEYS = {
    "model.hidden": [HIDDEN],
    "train.dtype": "float64",
    "train.epochs": EPOCHS,
    # Shares are uneven, and the last batch of each epoch has 1 of the 43 samples.
    "train.batch_size": BATCH,
    "train.seed": SEED,
    "optimizer.name": "sgd",
    "optimizer.lr": 1e-3,
    "optimizer.momentum": 0.9,
    "distributed.bucket_mb": 0.1,
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The keys that name the data and the first weights, and the weights that PyTorch ends with."""
    import torch  # Takes seconds, which a run that skips every test need not spend.
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("reference")
    arrays = save_arrays(folder / "data")
    x, y = torch.tensor(arrays["train_x"]).double(), torch.tensor(arrays["train_y"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.ModuleList([torch.nn.Linear(6, HIDDEN), torch.nn.Linear(HIDDEN, 3)]).double()
    save_file(layers.state_dict(prefix="layers."), folder / "start.safetensors")
    optimizer = torch.optim.SGD(layers.parameters(), KEYS["optimizer.lr"], momentum=0.9)
    for epoch in range(EPOCHS):
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(SEED + epoch))
        for batch in order.split(BATCH):
            optimizer.zero_grad()
            scores = layers[1](layers[0](x[batch]).relu())
            torch.nn.functional.cross_entropy(scores, y[batch]).backward()
            optimizer.step()
    paths = {"data.path": folder / "data", "model.init": folder / "start.safetensors"}
    return paths, layers.state_dict(prefix="layers.")


class Trial(Job):
    def __init__(self, folder, reference, device):
        paths, self.expected = reference
        super().__init__(folder, {**KEYS, **paths, "train.device": device})

    def check(self, result, ranks, backend):
        assert f"{ranks} rank" in result.stdout and backend in result.stdout
        assert largest_difference(self.weights(), self.expected) < 1e-9
        assert [record["samples"] for record in self.records("eval")] == [17] * EPOCHS


@pytest.fixture
def trial(request, tmp_path):
    return lambda device: Trial(tmp_path, request.getfixturevalue("reference"), device)


def start(launcher, ranks, job):
    if launcher == "allstep":
        return [ALLSTEP, "train", job.config, "-n", ranks]
    if launcher == "mpirun":
        return [*mpirun(ranks), WORKER, job.config]
    # Its agent owns MASTER_PORT.
    place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*torchrun, *place, "--no-python", WORKER, job.config]


@pytest.mark.cpu
@pytest.mark.parametrize(("launcher", "ranks"), [("allstep", 2), ("mpirun", 4), ("torchrun", 3)])
def test_each_launcher(trial, launcher, ranks):
    job = trial("cpu")
    result = run(*start(launcher, ranks, job), env={"TERM": "xterm"})
    job.check(result, ranks, "shm")
    assert "\x1b" not in result.stdout  # A pipe gets plain lines.


@pytest.mark.cpu
def test_two_hosts_from_one_command(trial, tmp_path):
    need_mpi()
    job = trial("cpu")
    with cluster(2) as hosts:
        env = {
            "OMPI_MCA_plm_rsh_agent": str(hosts[0].remote_shell),
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": SUBNET,
            "ALLSTEP_COMPRESSION": "off",  # The bytes are counted.
            "TMPDIR": str(tmp_path),
        }
        command = hosts[0].command(ALLSTEP, "train", job.config, "--hosts", "host0:1,host1:2")
        job.check(run(*command, env=env), 3, "mpi")
        gradients = sum(weight.nbytes for weight in job.expected.values()) * EPOCHS * 7
        assert all(host.bytes_sent() > gradients for host in hosts)


@pytest.mark.gpu
def test_one_gpu_and_a_resume(trial):
    need_gpus(1)
    job = trial("cuda")
    job.train("train.epochs=1", ranks=1)
    job.check(job.train(ranks=1), 1, "nccl")


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu(trial):
    need_gpus(1)
    job = trial("cuda")
    job.check(run(ALLSTEP, "run", "-n", 2, *sharing_a_gpu(WORKER, job.config)), 2, "nccl")


@pytest.mark.multi_gpu
@pytest.mark.parametrize("launcher", ["allstep", "mpirun", "torchrun"])
def test_all_gpus(trial, launcher):
    need_gpus(2)
    job = trial("auto")
    job.check(run(*start(launcher, gpu_count(), job)), gpu_count(), "nccl")
