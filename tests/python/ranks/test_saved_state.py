import collections
import gc

import allstep
import numpy
import pytest
import torch
from support.saving import Box, resume, save
from torch import nn


def step(replica):
    x = torch.ones(2, 2, device=replica.group.device)
    replica.backward(replica.module(x).square().mean(), 2)


def test_numpy_in_schedules_and_groups(group, folder):
    def job(stock):
        replica = allstep.Replica(group, nn.Linear(2, 2))
        kind = torch.optim.SGD if stock else allstep.SGD
        optimizer = kind(replica.module.parameters() if stock else replica, lr=0.5)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: numpy.cos(at / 10))
        return {"model": replica, "optimizer": optimizer, "schedule": schedule, "box": Box()}

    for stock in (False, True):
        first, second = job(stock), job(stock)
        first["optimizer"].step()
        first["schedule"].step()
        first["box"].content = [numpy.float32(2), numpy.arange(3), numpy.bool_(True), 2**70]
        save(group, folder / str(stock), **first)
        resume(group, folder / str(stock), **second)
        assert second["optimizer"].param_groups[0]["lr"] == 0.5 * numpy.cos(0.1)
        assert second["schedule"].get_last_lr() == [0.5 * numpy.cos(0.1)]
        assert repr(second["box"].content) == repr(first["box"].content)


@pytest.mark.parametrize("content", [Box(), lambda: 0, numpy.array([None]), collections.deque([1])])
def test_what_could_not_be_read_back_on_one_rank_is_refused_on_all(group, folder, content):
    last = group.size - 1
    box = Box([0, content if group.rank == last else None])
    with pytest.raises(allstep.Error, match=f'save "box" of rank {last}: content/1 is a '):
        save(group, folder, box=box)
    assert not list(folder.glob("step-*"))


class Changing(nn.Linear):
    """Its first forward grows a buffer, fills one, registers one and removes one."""

    def __init__(self):
        super().__init__(2, 2)
        self.calls = 0
        self.register_buffer("history", torch.zeros(2))
        self.register_buffer("filled", None)
        self.register_buffer("removed", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        self.history = torch.cat([self.history, x[0]])
        self.filled, self.removed = x * 2, None
        self.register_buffer("new", x.long() * 3)
        return super().forward(x)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("compiled", [0, 1])
def test_a_module_that_changed_resumes_whether_compiled_or_not(group, folder, compiled):
    def job(index):
        layer, average = Changing(), nn.Linear(2, 2)
        model = nn.Sequential(layer)
        if index == compiled:
            model, average = (torch.compile(it, backend="eager") for it in (model, average))
        replica = allstep.Replica(group, model)
        state = {"model": replica, "optimizer": allstep.Adam(replica), "average": average}
        return layer, state

    def train(layer, state):
        state["optimizer"].zero_grad()
        state["model"].backward(layer(torch.ones(2, 2, device=group.device)).square().mean(), 2)
        state["optimizer"].step()

    torch.manual_seed(1)
    first, saved = job(0)
    torch.manual_seed(2)
    second, resumed = job(1)
    train(first, saved)
    save(group, folder, **saved)
    resume(group, folder, **resumed)
    for _ in range(2):
        torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
        train(first, saved)
        train(second, resumed)
    assert resumed["average"].weight.equal(saved["average"].weight)


def test_a_buffer_that_the_program_resized_is_still_refused(group, folder):
    def replica(length):
        model = nn.Linear(2, 2)
        model.register_buffer("table", torch.zeros(length))
        return allstep.Replica(group, model)

    save(group, folder, model=replica(3))
    with pytest.raises(allstep.Error, match=r"table is Float\[3\] in the checkpoint"):
        resume(group, folder, model=replica(4))


def test_buffers_of_any_type_and_layout(cpu_group, folder):
    types = [torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint16]

    def replica(fill):
        model = nn.Linear(2, 2)
        for index, dtype in enumerate([*types, torch.complex128]):
            bits = torch.full((32,), fill, dtype=torch.uint8)
            model.register_buffer(f"typed{index}", bits.view(dtype))
        model.register_buffer("expanded", torch.full((1, 3), fill).expand(4, 3))
        model.register_buffer("coo", (torch.eye(3) * fill).to_sparse())
        model.register_buffer("csr", (torch.ones(3, 3).triu() * fill).to_sparse_csr())
        return allstep.Replica(cpu_group, model)

    def content(replica):
        return [
            it.to_dense().contiguous().view(torch.uint8).tolist() for it in replica.module.buffers()
        ]

    first, second = replica(3 + cpu_group.rank), replica(1)
    step(first)
    assert content(first) == content(replica(3))
    save(cpu_group, folder, model=first)
    resume(cpu_group, folder, model=second)
    assert content(second) == content(first)
    assert second.module.expanded.stride(0) == 0


def test_each_rank_gets_its_own_state_back(group, folder):
    def job(fill):
        model = nn.Linear(2, 2)
        replica = allstep.Replica(group, model, sync_buffers=False)
        model.register_buffer("own", torch.full((1 + group.rank,), fill, device=group.device))
        return {"model": replica, "loader": Box(fill), "same": Box(7)}

    save(group, folder, **job(group.rank + 1))
    resume(group, folder, **(resumed := job(0)))
    assert resumed["loader"].content == group.rank + 1
    assert resumed["model"].module.own.tolist() == [group.rank + 1] * (group.rank + 1)

    if group.size > 1 and (alone := group.split(0 if group.rank == 0 else None)):
        resume(alone, folder, same=Box())
        with pytest.raises(allstep.Error, match=r'"loader" was saved for each .*content differs'):
            resume(alone, folder, loader=Box())
        checkpoints, box = allstep.Checkpoints(alone, folder), Box()
        checkpoints.track_per_rank("loader", box, regroup=lambda states: {"content": states})
        checkpoints.resume()
        assert box.content == [{"content": rank + 1} for rank in range(group.size)]


@pytest.mark.several_ranks
def test_weights_and_optimizers_that_differ_are_saved_for_each_rank_and_end_the_job(group, folder):
    model = nn.Linear(2, 2).to(group.device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.full((2,), 1.0 + group.rank, device=group.device)).square().sum().backward()
    optimizer.step()
    model.bias.data += group.rank
    bias, moment = model.bias.detach().clone(), optimizer.state[model.weight]["exp_avg"]
    with pytest.raises(allstep.Error, match="state/0/exp_avg differs between rank 0.*been saved"):
        save(group, folder, model=model, optimizer=optimizer)
    model.reset_parameters()
    optimizer.state.clear()
    resume(group, folder, model=model, optimizer=optimizer)
    assert model.bias.equal(bias) and optimizer.state[model.weight]["exp_avg"].equal(moment)

    if alone := group.split(0 if group.rank == 0 else None):
        with pytest.raises(allstep.Error, match=r'"model" was saved for each .*(weight|bias) diff'):
            resume(alone, folder, model=model)
    group.barrier()
    with allstep.Checkpoints(group, folder) as checkpoints:
        checkpoints.track_per_rank("model", model)
        checkpoints.save(1)
        model.reset_parameters()
        checkpoints.resume()
    assert model.bias.equal(bias)


def test_state_per_sample_beside_moving_shares_is_refused_before_any_step(group, folder):
    own = group.split(0)
    _sampler = allstep.DistributedSampler(own, 8, batch_size=4, costs=[1.0] * 8)
    with pytest.raises(allstep.Error, match="give it fixed shares"):
        allstep.Checkpoints(own, folder).track_per_sample("hidden", 0)


def test_a_checkpoint_of_the_trainable_parameters_needs_the_same_base(group, folder):
    def make(base_seed):
        torch.manual_seed(base_seed)
        model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 2), nn.Linear(2, 1))
        model[:2].requires_grad_(False)
        replica = allstep.Replica(group, model)
        checkpoints = allstep.Checkpoints(group, folder)
        checkpoints.track("model", replica, trainable_only=True)
        return model, replica, checkpoints

    trained, replica, checkpoints = make(base_seed=1)
    trained[1].bias.requires_grad_(True)
    replica.backward(trained(torch.ones(1, 300, device=group.device)).sum(), 1)
    torch.optim.SGD(trained.parameters(), 0.1).step()
    trained[1].bias.requires_grad_(False)
    checkpoints.save(1)
    checkpoints.wait()
    (saved,) = folder.glob("step-*")
    assert set(allstep.read_checkpoint(saved, "model")) == {"1.bias", "2.weight", "2.bias"}
    assert sum(file.stat().st_size for file in saved.iterdir()) < trained[0].weight.nbytes / 4

    del checkpoints
    with pytest.raises(allstep.Error, match=r"frozen 0\.weight is not what they were trained with"):
        make(base_seed=2)[2].resume()
    gc.collect()
    resumed, _, checkpoints = make(base_seed=1)
    assert checkpoints.resume() == 1
    torch.testing.assert_close(resumed.state_dict(), trained.state_dict(), rtol=0, atol=0)
