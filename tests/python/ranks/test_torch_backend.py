"""The torch.distributed backend, against what one process computes."""

import contextlib
import copy
import functools
import json
import time
from datetime import timedelta

import allstep
import pytest
import torch
import torch.distributed as dist
from support import devices, standin
from support.twins import Net
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel

# torch 2.14 deprecates these two names for others that 2.11 lacks.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated:FutureWarning"
)


@pytest.fixture(scope="module", autouse=True)
def world(group):
    group.init_process_group()
    yield
    dist.destroy_process_group()


@pytest.fixture(params=[False, True], ids=["blocking", "async"])
def call(request, device):
    def call(collective, *args, **kwargs):
        if device.type != "cpu":
            devices.stall(device, 0.001)
        work = collective(*args, **kwargs, async_op=request.param)
        if request.param:
            work.wait()

    return call


def of_rank(rank, dtype=torch.float64, count=6):
    values = (torch.arange(count) * (rank + 2) + rank) % 7
    return (values > 2 if dtype == torch.bool else values * 6).to(dtype)


def of_all(group, dtype=torch.float64, count=6):
    return torch.stack([of_rank(rank, dtype, count) for rank in range(group.size)])


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.int64])
def test_reductions(group, device, call, dtype):
    rows = of_all(group, dtype)
    expected = {
        ReduceOp.SUM: rows.sum(0),
        ReduceOp.AVG: rows.double().mean(0),
        ReduceOp.MIN: rows.amin(0),
        ReduceOp.MAX: rows.amax(0),
        ReduceOp.PRODUCT: functools.reduce(torch.mul, rows),
    }
    if not dtype.is_floating_point:
        expected[ReduceOp.BAND] = functools.reduce(torch.bitwise_and, rows)
        expected[ReduceOp.BOR] = functools.reduce(torch.bitwise_or, rows)
        expected[ReduceOp.BXOR] = functools.reduce(torch.bitwise_xor, rows)
    for op, result in expected.items():
        strided = of_rank(group.rank, dtype).to(device).view(2, 3).t()
        call(dist.all_reduce, strided, op)
        same(strided.t().flatten(), result.to(dtype))
        own = of_rank(group.rank, dtype).to(device)
        call(dist.reduce, own, group.size - 1, op)
        same(own, result.to(dtype) if group.rank == group.size - 1 else rows[group.rank])
        given = of_rank(group.rank, dtype).repeat(group.size).to(device)
        call(dist.reduce_scatter_tensor, own, given, op)
        same((own, given), (result.to(dtype), rows[group.rank].repeat(group.size)))


def test_complex_reductions(group, device, call):
    rows = torch.complex(of_all(group), of_all(group).flip(1))
    for op, result in {ReduceOp.SUM: rows.sum(0), ReduceOp.AVG: rows.sum(0) / group.size}.items():
        own = rows[group.rank].to(device, copy=True)
        call(dist.reduce, own, 0, op)
        same(own, result if group.rank == 0 else rows[group.rank])
        call(dist.reduce_scatter_tensor, own, rows[group.rank].repeat(group.size).to(device), op)
        same(own, result)
    call(dist.reduce_scatter, own, [rows[group.rank].to(device)] * group.size, ReduceOp.PRODUCT)
    same(own, functools.reduce(torch.mul, rows))


def test_flags_large_halves_and_sparse_tensors(group, device, call):
    rows = of_all(group, torch.bool)
    results = {"SUM MAX BOR": rows.any(0), "PRODUCT MIN BAND": rows.all(0)}
    for ops, result in (results | {"BXOR": rows.sum(0) % 2 == 1}).items():
        for op in ops.split():
            own = rows[group.rank].to(device, copy=True)
            call(dist.all_reduce, own, getattr(ReduceOp, op))
            same(own, result)
    half = torch.full((3,), 60000, dtype=torch.float16).to(device)
    call(dist.all_reduce, half, ReduceOp.AVG)
    same(half, torch.full((3,), 60000, dtype=torch.float16))
    dense = [of_rank(rank).view(3, 2) * rank for rank in range(group.size)]
    sparse = dense[group.rank].to_sparse(1)
    call(dist.all_reduce, sparse)
    same(sparse.to_dense(), sum(dense))


def test_gathers_and_scatters(group, device, call):
    rank, size, last = group.rank, group.size, group.size - 1
    rows = of_all(group).to(device)
    own = rows[rank].clone()
    call(dist.broadcast, own, last)
    same(own, rows[last])

    ragged = [of_rank(peer, count=peer * 2).to(device) for peer in range(size)]
    outputs = [torch.zeros_like(part) for part in ragged]
    call(dist.all_gather, outputs, ragged[rank])
    same(outputs, ragged)
    call(dist.reduce_scatter, outputs[rank], ragged)
    same(outputs[rank], ragged[rank] * size)

    flat = torch.zeros_like(rows)
    flat[rank] = rows[rank]
    call(dist.all_gather_into_tensor, flat.view(-1), flat[rank])
    same(flat, rows)
    given = rows * (2 * rank + 1)
    call(dist.reduce_scatter_tensor, own, given.view(-1), ReduceOp.AVG)
    same((own, given), (rows[rank] * size, rows * (2 * rank + 1)))

    outputs = list(torch.zeros_like(rows)) if rank == last else None
    call(dist.gather, rows[rank], outputs, last)
    same(outputs, list(rows) if rank == last else None)
    call(dist.scatter, own, outputs, last)
    same(own, rows[rank])


@pytest.mark.filterwarnings("ignore:.*all_gather_coalesced:FutureWarning")
def test_gathers_of_lists_and_into_one_tensor(group, device, call):
    everyone = [[of_rank(peer), of_rank(peer, count=2)] for peer in range(group.size)]
    outputs = [[torch.zeros_like(part).to(device) for part in parts] for parts in everyone]
    call(dist.all_gather_coalesced, outputs, [part.to(device) for part in everyone[group.rank]])
    same(outputs, everyone)
    if hasattr(dist, "gather_single"):  # From torch 2.14 on.
        whole = torch.zeros(group.size * 6).double().to(device) if group.rank == 0 else None
        call(dist.gather_single, of_rank(group.rank).to(device), whole, 0)
        same(whole, of_all(group).flatten() if group.rank == 0 else None)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.complex64])
def test_all_to_all(group, device, call, dtype):
    def piece(source, target, rows):
        return of_rank(source * 3 + target, dtype, rows * 2).view(rows, 2).to(device)

    rank, peers = group.rank, range(group.size)
    for rows in (lambda a, b: 3, lambda a, b: (2 * a + b) % 3 * 9_000, lambda a, b: 0):
        sent = [piece(rank, peer, rows(rank, peer)) for peer in peers]
        expected = [piece(peer, rank, rows(peer, rank)) for peer in peers]
        outputs = [torch.zeros_like(part) for part in expected]
        call(dist.all_to_all, outputs, sent)
        same(outputs, expected)
        sizes = [[len(part) for part in parts] for parts in (expected, sent)]
        if rank == 0 and len({*sizes[0], *sizes[1]}) == 1:
            sizes = []
        strided = torch.cat(expected).t().contiguous().zero_().t()
        call(dist.all_to_all_single, strided, torch.cat(sent), *sizes)
        same(strided, torch.cat(expected))


@pytest.mark.filterwarnings("ignore:.*nn.functional.all_gather:FutureWarning")
def test_a_gather_has_a_gradient(group, device):
    from torch.distributed.nn.functional import all_gather

    own = of_rank(group.rank).to(device).requires_grad_()
    (torch.cat(all_gather(own)).square().sum() * (2 * group.rank + 1)).backward()
    same(own.grad, 2 * of_rank(group.rank) * group.size**2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_device_gathers_and_averages_with_no_pass_of_its_own(group, device, call, dtype):
    def launches(collective, *args):
        counter = standin.Counter() if standin.is_standin(device) else None
        call(collective, *args)
        return counter and dict(counter.operators)

    rank, size = group.rank, group.size
    rows = of_all(group, dtype, 20_000).to(device)
    whole, own, given = torch.empty_like(rows), torch.empty_like(rows[0]), rows * (2 * rank + 1)
    gather = launches(dist.all_gather_into_tensor, whole.view(-1), rows[rank])
    scatter = launches(dist.reduce_scatter_tensor, own, given.view(-1), ReduceOp.AVG)
    same((whole, own, given), (rows, rows[rank] * size, rows * (2 * rank + 1)))
    reduce = launches(dist.all_reduce, given, ReduceOp.AVG)
    same(given, rows * size)
    if standin.is_standin(device):
        # The failure flag, and the sample that it would make NaN.
        marks = {"cudaMemcpyAsync": 1, "aten::masked_fill_": 1} if size > 1 else {}
        division = {"aten::div_": 1} if size == 3 else {}  # NCCL would round a third.
        assert (gather, scatter, reduce) == (marks, marks | division, marks | division)


def test_a_part_may_lie_anywhere_in_the_whole_or_be_strided(group, device, call):
    rank, size = group.rank, group.size
    rows = of_all(group).to(device)
    whole = torch.zeros_like(rows)
    whole[0] = rows[rank]
    call(dist.all_gather_into_tensor, whole.view(-1), whole[0])
    same(whole, rows)
    strided = torch.zeros(6, 2, dtype=rows.dtype, device=device)[:, 0]
    for place in (strided, whole[rank], whole[0]):
        call(dist.reduce_scatter_tensor, place, whole.copy_(rows).view(-1))
        same(place, rows[rank] * size)
    call(dist.all_gather_into_tensor, whole.view(-1), strided.copy_(rows[rank]))
    same(whole, rows)


def test_a_calls_tensors_are_let_go_as_soon_as_its_stream_has_waited(group, device, call):
    whole, own = torch.ones(group.size * 64, device=device), torch.ones(64, device=device)
    storages = [StorageWeakRef(it.untyped_storage()) for it in (whole, own)]
    call(dist.all_gather_into_tensor, whole, own)
    call(dist.reduce_scatter_tensor, own, whole)
    del whole, own
    # On CPUs the thread that completes asynchronous calls may take a moment more.
    deadline = time.monotonic() + (30 if device.type == "cpu" else 0)
    while not all(storage.expired() for storage in storages):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_tensors_that_nobody_waits_for_are_not_reused_too_early(group, device):
    dist.all_reduce(torch.ones(3, 2, device=device).t(), ReduceOp.AVG, async_op=True)
    fresh = [torch.zeros(6, device=device) for _ in range(4)]
    dist.barrier()
    same(torch.stack(fresh), torch.zeros(4, 6))


def test_objects(group):
    words = [{"word": "x" * 40 * rank} for rank in range(group.size)]
    everyone, root, mine = [None] * group.size, [None] * group.size, [None]
    dist.all_gather_object(everyone, words[group.rank])
    dist.gather_object(words[group.rank], root if group.rank == 0 else None)
    dist.scatter_object_list(mine, root if group.rank == 0 else None)
    dist.broadcast_object_list(root)
    assert everyone == root == words and mine == [words[group.rank]]


def test_work_goes_on_though_nobody_waits(group, device):
    with torch.inference_mode():
        tensors = [torch.full((70_000,), 2.0 * group.rank, device=device) for _ in range(3)]
        works = [dist.all_reduce(tensor, ReduceOp.AVG, async_op=True) for tensor in tensors]
    doubled = works[0].get_future().then(lambda done: done.value()[0].max().item() * 2)
    assert doubled.wait() == 2 * (group.size - 1)
    deadline = time.monotonic() + 30
    while not works[1].is_completed():
        assert time.monotonic() < deadline
    assert tensors[1].min().item() == group.size - 1
    dist.barrier()
    assert tensors[2].min().item() == group.size - 1


def test_a_callback_may_wait_for_a_collective(group):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    if group.rank != 0:
        time.sleep(0.05)
    ones = torch.ones(2)
    assert dist.all_reduce(ones, async_op=True).get_future().then(again).wait()[0] == group.size**2


def test_an_asynchronous_call_does_not_wait_for_peers(group):
    other, one = dist.new_group(), torch.ones(1)
    if group.rank == 0:
        work = dist.all_reduce(one, group=other, async_op=True)
        times_out = pytest.raises(allstep.Error, match=r"timeout.*all_reduce at .*_backend.py")
        with times_out if group.size > 1 else contextlib.nullcontext():
            work.wait(timedelta(seconds=0.01))
        assert work.is_completed() == (group.size == 1)
    dist.barrier()
    work.wait() if group.rank == 0 else dist.all_reduce(one, group=other)
    assert one.item() == group.size
    dist.destroy_process_group(other)


def test_new_groups_need_only_their_members(group, device):
    for ranks in ([0], sorted({0, group.size - 1}), [group.size - 1]):
        part = dist.new_group(ranks)
        if group.rank not in ranks:
            with pytest.raises(TypeError, match="that this rank is in"):
                allstep.Group.from_process_group(part)
            continue
        total = torch.tensor([group.rank + 1.0], device=device)
        dist.all_reduce(total, group=part)
        assert total.item() == sum(ranks) + len(ranks)
        assert allstep.gather_each(allstep.Group.from_process_group(part), group.rank) == ranks
        dist.destroy_process_group(part)
        with pytest.raises(allstep.Error, match="destroyed"):
            part.allreduce([total])


@pytest.mark.several_ranks
def test_the_store_answers_as_torchs_does(group):
    def answers(store):
        store.set("text", "a")
        store.append("text", "b")
        keys = store.num_keys()
        return [
            [store.add("sum", addend) for addend in (5, -7)],
            [store.compare_set(*words) for words in (("new", "", "1"), ("new", "2", "3"))],
            [store.compare_set(*words) for words in (("new", "1", "4"), ("none", "1", "2"))],
            [store.delete_key("new"), store.delete_key("new"), store.num_keys() - keys],
            [store.check(["sum", "text"]), store.check(["sum", "new"])],
            store.clone().multi_get(["sum", "text"]),
        ]

    store = dist.PrefixStore("test", dist.distributed_c10d._get_default_store())
    dist.barrier()
    if group.rank == 1:
        assert answers(store) == answers(dist.HashStore())
        with pytest.raises(dist.DistStoreError, match=r"timeout.*absent"):
            store.wait(["absent"], timedelta(seconds=0.01))
        store.set("last", "word")
    assert store.get("last") == b"word"


def test_the_rest_is_refused_by_name(group, device):
    x, peer = torch.ones(group.size, device=device), (group.rank + 1) % group.size
    refusals = {
        "sends 1 elements from rank 0 to rank 0, which expects 2": lambda: dist.all_to_all_single(
            x.repeat(2), x
        ),
        r"cannot split \d rows among \d ranks as \[9]": lambda: dist.all_to_all_single(x, x, [9]),
        "allstep does not support send": lambda: dist.group.WORLD.send([x], peer, 0),
        "allstep does not support recv": lambda: dist.group.WORLD.recv([x], peer, 0),
        r"test_torch_backend.py:\d+ has no ReduceOp.BAND for Float": lambda: dist.all_reduce(
            x, ReduceOp.BAND
        ),
        "has no ReduceOp.AVG for Bool": lambda: dist.all_reduce(x.bool(), ReduceOp.AVG),
        r"test_torch_backend.py:\d+ needs a tensor of": lambda: dist.all_gather_into_tensor(
            x, x.repeat(2)
        ),
        "needs a list of": lambda: dist.reduce_scatter(x, [x] * (group.size + 1)),
    }
    for message, action in refusals.items():
        with pytest.raises(RuntimeError, match=message):
            action()
    dist.barrier()


def test_errors_name_the_users_line_behind_any_library():
    def call_from(file, inner):
        return eval(compile("\nlambda *_: inner()", file, "eval"), {"inner": inner})

    fault = functools.partial(dist.all_reduce, torch.ones(1), ReduceOp.BOR)
    library = call_from("/env/site-packages/library/calls.py", fault)
    through_the_standard_library = functools.partial(json.dumps, object(), default=library)
    with pytest.raises(allstep.Error, match=r"mine/train.py:2 has no"):
        call_from("/mine/train.py", through_the_standard_library)()


def test_set_timeout_holds_for_later_calls_of_any_kind(group, device):
    part = dist.new_group(timeout=timedelta(seconds=77))
    backend = part._get_backend(device)
    assert backend.options._timeout == timedelta(seconds=77)
    members = allstep.Group.from_process_group(part, timeout=88)
    assert backend.options._timeout == timedelta(seconds=88)
    with pytest.raises(allstep.Error, match="must be a positive"):
        part.set_timeout(timedelta(0))
    members.barrier()
    if group.rank == 0 and group.size > 1:
        part.set_timeout(timedelta(seconds=0.2))
        start = time.monotonic()
        with pytest.raises(allstep.PeerError, match="timeout"):
            members.barrier()
        assert time.monotonic() - start < 20
    dist.barrier()
    dist.destroy_process_group(part)


def test_a_mismatch_names_each_ranks_line(group):
    part = dist.new_group()
    model = DistributedDataParallel(nn.Linear(2, 2), process_group=part)

    def diverge():
        if group.rank == 0:
            model(torch.ones(2)).sum().backward()
        else:
            dist.broadcast(torch.ones(2), 0, part)

    if group.size == 1:
        diverge()
        same(model.module.weight.grad, torch.ones(2, 2))
    else:
        with pytest.raises(allstep.MismatchError) as caught:
            diverge()
        assert "dist.all_reduce" in caught.value.calls[0]
        assert "dist.broadcast" in caught.value.calls[1]
        assert all("test_torch_backend.py:" in caught.value.calls[rank] for rank in (0, 1))
    dist.destroy_process_group(part)


def train_beside_one_process(group, model, optimizer, twin, device):
    plain = torch.optim.AdamW(twin.parameters(), lr=0.02, eps=1e-3)
    for step in range(4):
        x = torch.randn(group.size, 3, 4, dtype=torch.float64).to(device)
        for net, update, share in ((model, optimizer, x[group.rank]), (twin, plain, x)):
            update.zero_grad()
            net(share, step).backward()
            update.step()


def assert_same_weights(parameters, twin, tolerance=1e-9):
    torch.testing.assert_close(
        [it.cpu() for it in parameters],
        [it.cpu() for it in twin.parameters()],
        rtol=0,
        atol=tolerance,
    )


def average_twice(_, bucket):
    def again(done):
        time.sleep(0.002 * dist.get_rank())
        return dist.all_reduce(done.value(), ReduceOp.AVG, async_op=True).get_future().wait()[0]

    future = default_hooks.allreduce_hook(None, bucket).then(again)
    time.sleep(0.001)
    return future


@pytest.mark.parametrize("way", ["plain", "hook", "zero"])
def test_ddp_equals_one_process(group, device, way):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    twin, net = Net().to(device), Net().to(device)
    if group.rank == 0:
        net.load_state_dict(twin.state_dict())
    model = DistributedDataParallel(net, find_unused_parameters=True, bucket_cap_mb=2e-4)
    settings = {"lr": 0.02, "eps": 1e-3}
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    if way == "hook":
        model.register_comm_hook(None, average_twice)
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
    train_beside_one_process(group, model, optimizer, twin, device)
    assert_same_weights(model.parameters(), twin)
    if way == "zero":
        optimizer.consolidate_state_dict()
        assert group.rank != 0 or len(optimizer.state_dict()["state"]) == 6


def test_fsdp2_equals_one_process(group, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    twin = Net().to(device)
    model, mesh = copy.deepcopy(twin), init_device_mesh(device.type, (group.size,))
    for part in (model.body, model.head, model.rare, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)
    train_beside_one_process(group, model, optimizer, twin, device)
    assert_same_weights([it.full_tensor() for it in model.parameters()], twin)


def test_torchmetrics_sees_all_ranks_beside_a_replica(group, device, recwarn):
    from torchmetrics import MeanMetric

    model = nn.ModuleDict({"net": nn.Linear(1, 1), "seen": MeanMetric()})
    allstep.Replica(allstep.Group.from_process_group(), model)
    values = torch.arange(7.0, device=device)
    model.seen.update(values[group.rank :: group.size].square())
    assert model.seen.compute().item() == pytest.approx(13)
    assert not [warning for warning in recwarn if "torch.distributed" in str(warning.message)]
