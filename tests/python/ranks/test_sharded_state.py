"""Checkpoints of state that the program has spread over the ranks."""

import dataclasses

import allstep
import pytest
import torch
import torch.distributed as dist
from support.saving import Box, resume, save
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

WHOLE = torch.arange(35.0).view(5, 7)


@pytest.fixture(scope="module")
def group(cpu_group):
    cpu_group.init_process_group()
    yield cpu_group
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def world(group):
    return DeviceMesh("cpu", range(group.size))


@pytest.fixture(scope="module")
def fewer(group):
    """The group and the mesh of all ranks but the last, which gets no group."""
    size = max(group.size - 1, 1)
    return group.split(0 if group.rank < size else None), DeviceMesh("cpu", range(size))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def make(seed, mesh=None):
    """Its tensors split unevenly, and leave some ranks without a row."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    model.register_buffer("table", torch.rand(3))
    for part in (model[0], model) if mesh else ():
        fully_shard(part, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)}


def train(job, steps, rank=0, ranks=1):
    for step in steps:
        batch = torch.randn(12, 4, generator=torch.Generator().manual_seed(step)).double()
        job["optimizer"].zero_grad()
        job["model"](batch[rank::ranks]).square().mean().backward()
        job["optimizer"].step()


def assert_same(job, reference):
    state = {name: whole(tensor) for name, tensor in job["model"].state_dict().items()}
    torch.testing.assert_close(state, dict(reference["model"].state_dict()), rtol=0, atol=1e-12)


def test_fsdp2_goes_on_like_one_process_on_fewer_ranks_and_on_more(group, folder, world, fewer):
    reference, first = make(0), make(0, world)
    train(first, range(2), group.rank, group.size)
    save(group, folder / "all", **first)
    train(reference, range(2))
    (saved,) = folder.glob("all/step-*")
    assert_close = torch.testing.assert_close
    assert_close(allstep.read_checkpoint(saved, "model"), dict(reference["model"].state_dict()))
    assert_close(
        allstep.read_checkpoint(saved, "optimizer"),
        {
            f"state/{index}/{name}": tensor
            for index, state in reference["optimizer"].state_dict()["state"].items()
            for name, tensor in state.items()
        },
    )
    resume(group, folder / "all", **(unsharded := make(1)))
    assert_same(unsharded, reference)

    some, mesh = fewer
    if some:
        resume(some, folder / "all", **(second := make(2, mesh)))
        train(second, range(2, 4), some.rank, some.size)
        save(some, folder / "fewer", **second)
    group.barrier()
    resume(group, folder / "fewer", **(third := make(3, world)))
    train(third, range(4, 6), group.rank, group.size)
    train(reference, range(2, 6))
    assert_same(third, reference)


def test_a_checkpoint_of_an_unsharded_job_is_sharded(group, folder, world):
    train(reference := make(0), range(2))
    save(group, folder, **reference)
    resume(group, folder, **(sharded := make(1, world)))
    train(sharded, range(2, 4), group.rank, group.size)
    train(reference, range(2, 4))
    assert_same(sharded, reference)


def test_any_placement_is_stored_once_and_resumes_as_any_other(group, folder, world):
    grid = DeviceMesh("cpu", [list(range(group.size))])
    layouts = [(world, [it]) for it in (Shard(0), Shard(1), Replicate())]
    layouts += [(grid, [Shard(0), Shard(1)]), (grid, [Replicate(), Shard(0)])]

    def tensors(source):
        return [distribute_tensor(source, *layout, src_data_rank=None) for layout in layouts]

    summed = DTensor.from_local(WHOLE * (group.rank == group.size - 1), world, [Partial()])
    scalar = distribute_tensor(torch.tensor(2.0), world, [Replicate()])
    save(group, folder, box=Box([*tensors(WHOLE), summed]), scalar=Box(scalar))
    (saved,) = folder.glob("step-*")
    stored = allstep.read_checkpoint(saved, "box")
    assert len(stored) == 6 and all(it.equal(WHOLE) for it in stored.values())
    for turn in range(len(layouts)):
        others = tensors(torch.zeros_like(WHOLE))
        others = [*others[turn:], *others[:turn], others[turn]]
        resume(group, folder, box=(box := Box(others)), scalar=(lazy := Box()))
        assert [it.placements for it in box.content] == [it.placements for it in others]
        assert all(it.full_tensor().equal(WHOLE) for it in box.content)
        assert lazy.content.full_tensor() == 2


@dataclasses.dataclass
class Average:
    weights: torch.Tensor
    rank: int


def test_functions_may_give_dtensors_beside_state_of_each_rank(group, folder, world):
    restored = []
    with allstep.Checkpoints(group, folder) as checkpoints:
        state = Average(distribute_tensor(WHOLE, world, [Shard(0)]), group.rank)
        checkpoints.track("average", lambda: state, restored.append)
        checkpoints.save(1)
        checkpoints.resume()
    assert restored[0]["rank"] == group.rank
    assert restored[0]["weights"].to_local().equal(state.weights.to_local())


@pytest.mark.several_ranks
def test_parts_that_make_up_no_one_tensor_are_saved_for_each_rank(group, folder, world, fewer):
    def box(fill):
        return Box(DTensor.from_local(WHOLE * fill, world, [Replicate()]))

    save(group, folder, box=box(group.rank + 1))
    resume(group, folder, box=(resumed := box(0)))
    assert resumed.content.to_local().equal(WHOLE * (group.rank + 1))
    if some := fewer[0]:
        with pytest.raises(allstep.Error, match="parts of content make up no one tensor"):
            resume(some, folder, box=box(0))


@pytest.mark.several_ranks
def test_a_tensor_subclass_is_compared_by_what_it_wraps(group, folder):
    from torch.testing._internal.two_tensor import TwoTensor

    with torch.serialization.safe_globals([TwoTensor]):
        save(group, folder, box=Box(TwoTensor(WHOLE.clone(), WHOLE + group.rank)))
        resume(group, folder, box=(box := Box()))
    assert box.content.b.equal(WHOLE + group.rank)
