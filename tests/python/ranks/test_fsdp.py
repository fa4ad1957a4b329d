"""A Replica of a model after fully_shard(), against one process."""

import copy
import gc
import itertools

import allstep
import pytest
import torch
import torch.distributed as dist
from allstep._integrations.bridge import Bridge
from allstep._integrations.local_batch import LocalBatch
from support.saving import resume, save
from support.sharding import (
    SENTENCES,
    Model,
    adamw,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    batch,
    failing_in,
    loss_of,
    make_model,
    pair,
    shard,
    share_of,
    step,
    train_both,
    train_epochs,
    whole,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@pytest.fixture(scope="module")
def mesh(group):
    group.init_process_group()
    yield DeviceMesh(group.device.type, range(group.size))
    gc.collect()  # A sharded replica that lives on would make later tests' steps hold meetings.
    dist.destroy_process_group()


def test_uneven_shares_end_as_one_process_across_a_resume_on_more_ranks(group, mesh, folder):
    def job(ranks, its_mesh, seed):
        model = shard(make_model(group.device, seed), its_mesh)
        shares = [1 + 2 * rank for rank in range(ranks.size)]
        loader = allstep.DataLoader(ranks, SENTENCES, 13, shares=shares)  # The last batch has one.
        return {"model": allstep.Replica(ranks, model), "optimizer": adamw(model), "data": loader}

    size = max(group.size - 1, 1)
    fewer = group.split(0 if group.rank < size else None)
    smaller_mesh = DeviceMesh(group.device.type, range(size))
    if fewer:
        train_epochs(*(first := job(fewer, smaller_mesh, 0)).values(), until=6)
        save(fewer, folder, **first)
    group.barrier()
    resume(group, folder, **(second := job(group, mesh, 1)))
    train_epochs(*second.values(), until=12)

    plain = adamw(twin := make_model(group.device))
    batches = itertools.cycle(torch.stack(SENTENCES).to(group.device).split(13))
    for number, words in enumerate(itertools.islice(batches, 12)):
        if number == 6:
            (saved,) = folder.glob("step-*")
            state = {name: whole(it) for name, it in twin.state_dict().items()}
            assert_close(allstep.read_checkpoint(saved, "model"), state, 1e-9)
        plain.zero_grad()
        loss_of(twin, words).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        plain.step()
    assert_same_state(second["model"].module, twin, 1e-9)


def test_checkpoints_pass_between_sharded_and_whole_replicas(group, mesh, folder):
    def by_columns(parameter):
        return Shard(1) if parameter.ndim == 2 and parameter.shape[1] % group.size == 0 else None

    def make(seed, sharded):
        model = make_model(group.device, seed, between=lambda: [nn.Linear(5, 6), nn.Linear(6, 5)])
        model.register_buffer("table", torch.rand(3).to(group.device))
        if sharded:
            model.blocks[1] = checkpoint_wrapper(model.blocks[1])
            shard(model, mesh, shard_placement_fn=by_columns)
        return allstep.Replica(group, model)

    first, second, third = make(0, False), make(1, True), make(2, False)
    save(group, folder / "whole", model=first)
    loss_of(second, batch(group.device))  # Leaves the old weights gathered.
    resume(group, folder / "whole", model=second)
    assert_close(*(whole(loss_of(it, batch(group.device))) for it in (first, second)))
    save(group, folder / "sharded", model=second)
    resume(group, folder / "sharded", model=third)
    assert_same_state(third, first, 0)
    (saved,) = folder.glob("sharded/step-*")
    assert allstep.read_checkpoint(saved, "model").keys() == first.module.state_dict().keys()


def freeze_some(model):
    model.blocks[0].requires_grad_(False)
    model.blocks[1][0].weight.requires_grad_(False)
    return model


def test_frozen_parameters_get_no_gradient_and_can_be_left_out_of_checkpoints(group, mesh, folder):
    def tracking(replica):
        checkpoints = allstep.Checkpoints(group, folder)
        checkpoints.track("model", replica, trainable_only=True)
        return checkpoints

    model, twin = map(freeze_some, pair(mesh, group.device))
    with tracking(train_both(group, model, twin)) as checkpoints:
        checkpoints.save(1)
    del checkpoints
    assert_same_gradients(model, twin)
    assert "blocks.0.0.weight" not in allstep.read_checkpoint(next(folder.glob("step-*")), "model")
    for again in map(freeze_some, pair(mesh, group.device)):
        tracking(allstep.Replica(group, again)).resume()
        assert_same_state(again, twin)
    other = freeze_some(shard(make_model(group.device, seed=1), mesh))
    with pytest.raises(allstep.Error, match="is not what they were trained with"):
        tracking(allstep.Replica(group, other)).resume()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(group, mesh, use_reentrant):
    def run(block, hidden):
        return checkpoint(block, hidden, use_reentrant=use_reentrant)

    train_both(group, *pair(mesh, group.device), run=run)


@pytest.mark.parametrize("way", ["kept gathered", "prefetched", "offloaded", "hybrid", "in part"])
def test_ways_of_sharding(group, mesh, way):
    twin, make_optimizer = make_model(group.device), adamw
    model = copy.deepcopy(twin)
    if way == "kept gathered":
        shard(model, mesh, reshard_after_forward=False).set_reshard_after_backward(False)
    elif way == "prefetched":
        shard(model, mesh).set_modules_to_forward_prefetch([*model.blocks])
    elif way == "offloaded":
        shard(model, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    elif way == "hybrid":
        ranks = torch.arange(group.size).view(-1, 2 if group.size == 4 else 1)
        if group.rank >= ranks.shape[1]:
            model = make_model(group.device, seed=1)  # It gets the first replica's shards.
        shard(model, DeviceMesh(group.device.type, ranks, mesh_dim_names=("replicate", "shard")))
    else:
        for block in model.blocks[1:]:
            fully_shard(block, mesh=mesh)

        def make_optimizer(it):
            return torch.optim.SGD(it.parameters(), lr=0.1, momentum=0.9, foreach=False)

    train_both(group, model, twin, make_optimizer=make_optimizer)


def test_a_model_from_the_meta_device(group, mesh):
    with torch.device("meta"):
        model = Model().double()
    shard(model, mesh)
    with pytest.raises(allstep.Error, match=r"on the meta device: call model\.to_empty"):
        allstep.Replica(group, model)
    model.to_empty(device=group.device)
    twin = make_model(group.device)
    state = twin.state_dict()
    model.load_state_dict({k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in state.items()})
    train_both(group, model, twin)


def test_a_mixed_precision_policy_and_a_loss_in_bfloat16(group, mesh):
    """The gradient is exact in bfloat16, but most ranks' shares of the loss are not."""
    model = nn.Linear(4, 1, bias=False).to(group.device)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    replica = allstep.Replica(group, fully_shard(model, mesh=mesh, mp_policy=policy))
    rows = [2**rank for rank in range(group.size)]
    loss = model(torch.full((rows[group.rank], 4), 2.0**group.rank, device=group.device)).mean()
    assert loss.dtype == torch.bfloat16
    replica.backward(loss)
    expected = sum(count * count for count in rows) / sum(rows)
    assert_close(whole(model.weight.grad), torch.full((1, 4), expected), 1e-6)


@pytest.mark.parametrize("sums_each_time", [True, False])
def test_accumulation_with_other_numbers_of_micro_batches(group, mesh, sums_each_time):
    model, twin = pair(mesh, group.device)
    replica = allstep.Replica(group, model, loss_scaling=allstep.LossScaling(256))
    model.set_requires_gradient_sync(sums_each_time)
    for number in range(2):  # The second step adds to the first.
        words = batch(group.device, number)
        share = share_of(group, words, idle=0 if number else None)
        parts = [] if share is None else share.split(2)
        replica.begin_step(len(parts))
        for part in parts:
            step(replica, part)
        loss_of(twin, words).backward()
        assert_same_gradients(model, twin)


@pytest.mark.several_ranks
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_rank_without_samples_may_leave_out_zero_grad(group, mesh, set_to_none):
    model, twin = pair(mesh, group.device)
    replica = allstep.Replica(group, model)
    for number in range(3):
        share = share_of(group, words := batch(group.device, number), idle=number)
        if share is not None:
            model.zero_grad(set_to_none)
        step(replica, share)
        twin.zero_grad()
        loss_of(twin, words).backward()
        assert_same_gradients(model, twin)
    if group.rank == 0:
        model.zero_grad(set_to_none)
    with pytest.raises(allstep.Error, match="all ranks must call zero_grad"):
        step(replica, words)


def test_ranks_may_run_different_modules(group, mesh):
    """Rank r leaves out block r + 1. No rank runs the first block, which so gets no gradient."""

    def loss_on(net, rank):
        left_out = (net.blocks[0], net.blocks[(rank + 1) % 3])
        words = batch(group.device, rank, rows=3)
        return loss_of(net, words, run=lambda block, x: x if block in left_out else block(x))

    model, twin = pair(mesh, group.device)
    allstep.Replica(group, model).backward(loss_on(model, group.rank))
    (sum(loss_on(twin, rank) for rank in range(group.size)) / group.size).backward()
    assert_same_gradients(model, twin)


def test_terms_with_different_counts_and_a_penalty(group, mesh):
    def losses(net, words):
        penalties = []
        hook = net.blocks[0][0].register_forward_hook(
            lambda layer, *_: penalties.append((layer.weight * layer.weight).sum())
        )
        scores = net(words)
        hook.remove()
        of_sentences = scores.view(len(words), -1).square().mean()
        return F.cross_entropy(scores, words.flatten()) + of_sentences + 0.1 * penalties[0]

    model, twin = pair(mesh, group.device)
    replica = allstep.Replica(group, model)
    share = next(iter(allstep.DataLoader(group, SENTENCES, 10, micro_batch_size=3)))
    replica.forward_backward(lambda words: losses(model, words), share)
    losses(twin, batch(group.device)).backward()
    assert_same_gradients(model, twin)


def test_the_step_of_a_whole_student_serves_a_sharded_teacher(group, mesh):
    teacher, its_twin = (it.requires_grad_(False) for it in pair(mesh, group.device))
    student, twin = (make_model(group.device, seed=1) for _ in range(2))
    replicas = allstep.Replica(group, teacher), allstep.Replica(group, student)
    share = share_of(group, words := batch(group.device), idle=0)
    replicas[1].backward(None if share is None else F.mse_loss(student(share), teacher(share)))
    F.mse_loss(twin(words), its_twin(words)).backward()
    assert_same_gradients(student, twin)


def test_a_loss_over_the_rows_of_all_ranks(group, mesh):
    model, twin = pair(mesh, group.device)
    replica, words = allstep.Replica(group, model), batch(group.device)
    rows, _ = allstep.gather_with_grad(group, model(share_of(group, words)))
    replica.backward(rows.logsumexp(0).mean())
    twin(words).logsumexp(0).mean().backward()
    assert_same_gradients(model, twin)


def test_batch_norm_sees_the_global_batch(group, mesh):
    twin = make_model(group.device, between=lambda: [nn.BatchNorm1d(5)])
    train_both(group, shard(copy.deepcopy(twin), mesh), twin)


def test_a_sparse_embedding_gets_a_dense_gradient(group, mesh):
    model, twin = pair(mesh, group.device)
    model.embedding.sparse = True
    model.head.forward = twin.head.forward = lambda hidden: F.pad(hidden, (0, 4))
    train_both(group, model, twin)


def test_fixed_micro_batches_draw_what_a_whole_replica_draws(group, mesh):
    twin = make_model(group.device, between=lambda: [nn.Dropout(0.3), nn.BatchNorm1d(5)])
    models = shard(copy.deepcopy(twin), mesh), twin
    for model in models:
        loader = allstep.DataLoader(group, SENTENCES, 18, micro_batch_size=4)
        train_epochs(allstep.Replica(group, model, seed=3), adamw(model), loader, until=3)
    assert_same_state(*models)


def test_balanced_shares(group, mesh):
    models = pair(mesh, group.device)
    for model, balance in zip(models, (True, False), strict=True):
        loader = allstep.DataLoader(group, SENTENCES, 10, balance=balance)
        train_epochs(allstep.Replica(group, model), adamw(model), loader, until=12)
    assert_same_state(*models, 1e-9)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_failure_on_one_rank_hangs_nobody(group, mesh, place):
    model, twin = pair(mesh, group.device)
    replica = allstep.Replica(group, model)
    share = next(iter(allstep.DataLoader(group, SENTENCES, 10, micro_batch_size="auto")))

    def compute_with(error):
        def compute(words):
            fails = group.rank == 0 and len(words) > 2
            return loss_of(model, words, **{"run": failing_in(place, error)} if fails else {})

        return compute

    with pytest.raises(KeyError if group.rank == 0 else allstep.PeerError):
        replica.forward_backward(compute_with(KeyError("mine")), share)
    assert all(it.grad is None for it in model.parameters())
    replica.forward_backward(compute_with(torch.OutOfMemoryError("injected")), share)
    loss_of(twin, batch(group.device)).backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("policy", ["skip", "stop"])
def test_a_gradient_that_is_not_finite_reaches_no_weight(group, mesh, policy):
    model, twin = pair(mesh, group.device)
    replica, last = allstep.Replica(group, model, non_finite=policy), group.size - 1
    optimizer, share = adamw(model), share_of(group, batch(group.device))

    def spoil(block, hidden):
        if group.rank == last and block is model.blocks[0]:
            hidden.register_hook(lambda gradient: gradient * torch.inf)
        return block(hidden)

    if policy == "stop":
        with pytest.raises(allstep.Error, match=f"not finite on rank {last}"):
            step(replica, share, run=spoil)
    else:
        step(replica, share)
        step(replica, share, run=spoil)
        assert (replica.last_step.non_finite_ranks, replica.skipped_steps) == ([last], 1)
    optimizer.step()
    assert_same_state(model, twin, 0)
    step(replica, share)
    loss_of(twin, batch(group.device)).backward()
    assert_same_gradients(model, twin)


def test_evaluation_on_uneven_shares_sees_the_latest_weights(group, mesh):
    model, twin = pair(mesh, group.device)
    replica, plain = allstep.Replica(group, model), adamw(twin)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3, fused=True)
    everything = torch.stack(SENTENCES).to(group.device)

    def measure(words):
        return {"loss": (loss_of(model, words), (words >= 0).sum())}

    # The first loader's last batch has one sample, and the second has more batches on higher ranks.
    own = everything[group.rank :: group.size].tensor_split(1 + group.rank)
    for loader in (allstep.DataLoader(group, SENTENCES, 13, micro_batch_size=3), own):
        assert_close(replica.evaluate(measure, loader)["loss"], loss_of(twin, everything).item())
        optimizer.zero_grad(), plain.zero_grad()
        step(replica, share_of(group, batch(group.device)))
        loss_of(twin, batch(group.device)).backward()
        loss_of(model, everything)  # FSDP2 alone would keep these weights past the update.
        optimizer.step(), plain.step()


def test_hooks_on_parameters_see_the_whole_step(group, mesh):
    model, twin = pair(mesh, group.device)
    replica, seen = allstep.Replica(group, model), []
    model.head.bias.register_post_accumulate_grad_hook(lambda it: seen.append(whole(it.grad)))
    share = next(iter(allstep.DataLoader(group, SENTENCES, 10, micro_batch_size=2)))
    replica.forward_backward(lambda words: loss_of(model, words), share)
    loss_of(twin, batch(group.device)).backward()
    assert_close(seen, [whole(twin.head.bias.grad)])


def test_fsdp2_averages_again_once_the_replica_is_gone(group, mesh):
    model, twin = pair(mesh, group.device)
    step(allstep.Replica(group, model), share_of(group, batch(group.device)))
    model.zero_grad()
    for net in (model, twin):
        loss_of(net, batch(group.device)).backward()
    assert_same_gradients(model, twin)


def test_gradients_that_would_be_wrong_are_refused(group, mesh):
    model, words = pair(mesh, group.device)[0], batch(group.device)
    replica, optimizer = allstep.Replica(group, model), adamw(model)
    loss_of(model, words).backward()
    for use in (optimizer.step, lambda: replica.clip_grad_norm(1), lambda: step(replica, words)):
        with pytest.raises(allstep.Error, match="a backward that is not its replica's"):
            use()
    optimizer.zero_grad(set_to_none=False)
    step(replica, words)
    optimizer.step()

    loss_of(model, words)
    with pytest.raises(allstep.Error, match="make it before running the model"):
        adamw(model).step()

    for gather in (lambda it: it, lambda it: it.full_tensor()):
        penalty = gather(model.blocks[0][0].weight.square().sum())
        with pytest.raises(allstep.Error, match="outside the forward pass of its sharded module"):
            replica.backward(loss_of(model, words) + penalty)


def test_what_cannot_work_is_refused_by_name(group, mesh):
    def refused(words):
        return pytest.raises(allstep.Error, match=words)

    model, twin = pair(mesh, group.device)
    with refused("`wire` after fully_shard"):
        allstep.Replica(group, model, wire="bfloat16")
    with refused(r"use torch\.optim\.AdamW"):
        allstep.AdamW(allstep.Replica(group, model))

    replica = allstep.Replica(group, twin)
    shard(twin, mesh)
    with refused(r"a later fully_shard\(\)"):
        step(replica, batch(group.device))

    layer = nn.Linear(6, 6).to(group.device)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [Shard(0)]))
    with refused("tensor parallelism.*parameter weight"):
        allstep.Replica(group, layer)

    with refused("adapters refuse fully_shard"):
        Bridge(group, LocalBatch, "").replicate([model], scales_loss=False)

    first_version = FullyShardedDataParallel.__new__(FullyShardedDataParallel)  # It needs a GPU.
    nn.Module.__init__(first_version)
    with refused("FullyShardedDataParallel"):
        allstep.Replica(group, nn.Sequential(first_version))


@pytest.mark.several_ranks
def test_sharding_that_does_not_fit_the_ranks_is_refused_by_name(group, mesh):
    def refuses(words, model, ranks=group):
        with pytest.raises(allstep.Error, match=words):
            allstep.Replica(ranks, model)

    device = group.device.type
    layer = fully_shard(nn.Linear(6, 6), mesh=mesh)
    refuses("are not those of its group", layer, group.split(group.rank))
    refuses(
        r"rank 1 has parameter weight: .*\[7, 6\]",
        fully_shard(nn.Linear(6, 6 + group.rank), mesh=mesh),
    )

    grid = DeviceMesh(device, [range(group.size)], mesh_dim_names=("dp", "tp"))
    layer = nn.Linear(6, 6, bias=False)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), grid["tp"], [Shard(1)]))
    refuses("tensor parallelism.*unlike weight", fully_shard(layer, mesh=grid["dp"]))

    if group.size == 4:  # The number must divide that of the ranks.
        refuses(
            "reshard_after_forward",
            fully_shard(nn.Linear(6, 6), mesh=mesh, reshard_after_forward=2),
        )
    if device == "cpu":
        gloo = DeviceMesh.from_group(dist.new_group(backend="gloo"), device)
        refuses("on the backend gloo", fully_shard(nn.Linear(6, 6), mesh=gloo))
    else:
        on_cpu = DeviceMesh("cpu", range(group.size))
        refuses("on a cpu mesh", fully_shard(nn.Linear(6, 6), mesh=on_cpu))
