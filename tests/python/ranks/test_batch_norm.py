"""Stock BatchNorm in a Replica, against one process on the whole batch."""

import copy
import gc
import io
import logging
import warnings

import allstep
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet

several_ranks = pytest.mark.several_ranks


def network(norm=nn.BatchNorm1d, **options):
    layers = nn.Linear(3, 4), norm(4, **options), nn.Tanh(), nn.Linear(4, 5), norm(5, **options)
    return nn.Sequential(*layers).double()


def loss_of(model, x):
    return (model(x) + 1).sin().mean()


def batches(count, shape=(7, 3)):
    """The same on all ranks."""
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(count)).double())


def share(group, x, idle=()):
    """The rows are dealt to the ranks that are not `idle`, or to rank 0 if all are."""
    busy = [rank for rank in range(group.size) if rank not in idle] or [0]
    return x[busy.index(group.rank) :: len(busy)] if group.rank in busy else x[:0]


def run(replica, x, loss=loss_of):
    if len(x):
        replica.backward(loss(replica.module, x.to(replica.group.device)), len(x))
    else:
        replica.skip()


def assert_same(model, reference):
    ours, theirs = (
        {**{name: it.grad for name, it in each.named_parameters()}, **dict(each.named_buffers())}
        for each in (model, reference)
    )
    ours = {name: None if it is None else it.cpu() for name, it in ours.items()}
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)


def assert_exact(replica, reference, inputs, loss=loss_of, reference_loss=loss_of):
    """Steps without an idle rank come before and after those with one: they plan the buckets."""
    last = replica.group.size - 1
    for idle, x in zip([(), (), (0,), (last,), ()], inputs, strict=False):
        replica.module.zero_grad()
        reference.zero_grad()
        run(replica, share(replica.group, x, idle), loss)
        reference_loss(reference, x).backward()
        assert_same(replica.module, reference)


def pair(group, model, **options):
    reference = copy.deepcopy(model)
    return allstep.Replica(group, model, bucket_mb=1e-5, **options), reference


def test_a_stock_resnet_with_uneven_and_empty_shares(group):
    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=3).double()
    reference = copy.deepcopy(model)
    replica = allstep.Replica(group, model)
    assert_exact(replica, reference, batches(4, (5, 3, 8, 8)))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_an_idle_rank_keeps_its_own_running_statistics_up_to_date(group, options):
    assert_exact(*pair(group, network(**options), sync_buffers=False), batches(5))


class Activated(nn.BatchNorm1d):
    """As timm's layers are written."""

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(x, *state, self.training, self.momentum, self.eps).sigmoid()


class Doubled(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize("norm", [Activated, Doubled])
def test_a_subclass_keeps_its_forward(group, norm):
    assert_exact(*pair(group, network(norm)), batches(5))


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_idle_rank_serves_recomputations(group, reentrant):
    def loss(model, x):
        return loss_of(model[3:], checkpoint(model[1:3], model[0](x), use_reentrant=reentrant))

    assert_exact(*pair(group, network()), batches(5), loss, loss)


def test_ranks_with_different_numbers_of_micro_batches(group):
    replica, reference = pair(group, network())
    last = group.size - 1
    for idle in [[(), (0,), (0,)], [(0,), (last,), ()], [(last,)] * 3, [()] * 3]:
        replica.module.zero_grad()
        reference.zero_grad()
        inputs = batches(3)
        mine = [share(group, x, ranks) for x, ranks in zip(inputs, idle, strict=True)]
        while mine and len(mine[-1]) == 0:
            mine.pop()
        replica.begin_step(sum(map(len, mine)), len(mine))
        for x in mine:
            run(replica, x)
        for x in inputs:
            (loss_of(reference, x) / 3).backward()
        assert_same(replica.module, reference)


def test_a_critic_without_norms_serves_its_generators(group):
    models = nn.Linear(5, 1).double(), network()
    (critic, their_critic), (generator, their_generator) = (pair(group, it) for it in models)
    (x,) = batches(1)
    mine = share(group, x, idle=[0])
    run(critic, mine, lambda model, x: loss_of(model, generator(x).detach()))
    loss_of(their_critic, their_generator(x).detach()).backward()
    assert_same(critic.module, their_critic)
    assert_same(generator.module, their_generator)


def test_layers_stay_what_they_were_and_copies_know_nothing_of_allstep(group):
    model = network()
    layer, attributes = model[1], set(vars(model[1]))
    layer.register_forward_hook(triple)
    replica, reference = pair(group, model)
    assert model[1] is layer and type(layer) is nn.BatchNorm1d
    assert_exact(replica, reference, batches(3))

    file = io.BytesIO()
    torch.save(model, file)
    assert b"allstep" not in file.getvalue()
    x = torch.randn(4, 3).double().to(group.device)
    if group.rank == 0:
        assert set(vars(copy.deepcopy(model)[1])) == attributes
        torch.testing.assert_close(model.eval()(x).cpu(), reference.eval()(x.cpu()))
    del replica
    gc.collect()
    assert set(vars(layer)) == attributes


def triple(layer, inputs, output):
    return output * 3


def test_a_model_can_be_exported_on_one_rank(cpu_group):
    replica, reference = pair(cpu_group, network())
    (x,) = batches(1)
    if cpu_group.rank == 0:
        model, expected = replica.module.eval(), reference.eval()(x)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated.
            torch.testing.assert_close(torch.jit.script(model)(x), expected)
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)


def test_a_compiled_model(cpu_group, caplog):
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList(nn.BatchNorm1d(3 + wider) for wider in range(10))

        def forward(self, x):
            for norm in self.norms:
                x = norm(x).tanh()
                x = torch.cat([x, x[:, :1] * x[:, 1:2]], 1)
            return x

    replica, reference = pair(cpu_group, Deep().double())
    compiled = torch.compile(replica.module, backend="aot_eager")
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    try:
        assert_exact(replica, reference, batches(4), lambda _, x: loss_of(compiled, x))
    finally:
        logger.removeHandler(caplog.handler)
    assert "recompile_limit" not in caplog.text


def test_a_layer_that_is_added_later_is_followed(group):
    replica, reference = pair(group, network())
    assert_exact(replica, reference, batches(1))
    for model in (replica.module, reference):
        model.append(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(5)).double())
    replica.module.to(group.device)
    assert_exact(replica, reference, batches(4))


@several_ranks
def test_a_layer_that_slips_in_unnoticed_is_named_and_then_followed(group):
    replica, reference = pair(group, network())
    layer = nn.BatchNorm1d(3, track_running_stats=False).double()
    reference.insert(0, copy.deepcopy(layer))
    replica.module.insert(0, layer.to(group.device))
    (x,) = batches(1, (2 * group.size, 3))
    with pytest.raises(allstep.Error, match=r"layer 0 of replica \d+ was added after"):
        run(replica, share(group, x))
    reference.load_state_dict(replica.module.state_dict())
    assert_exact(replica, reference, batches(4))


@several_ranks
@pytest.mark.parametrize("saved", [None, "local"])
@pytest.mark.parametrize("given", [None, "sync", "local"])
def test_a_job_resumes_as_it_was_saved_unless_told_otherwise(group, folder, saved, given):
    def job(batch_norm):
        replica = allstep.Replica(group, nn.BatchNorm1d(1), batch_norm=batch_norm)
        checkpoints = allstep.Checkpoints(group, folder)
        checkpoints.track("model", replica)
        return replica, checkpoints

    replica, checkpoints = job(saved)
    checkpoints.save(1)
    checkpoints.wait()
    del replica, checkpoints
    replica, checkpoints = job(given)
    checkpoints.resume()
    x = torch.full((2, 1), float(group.rank == 0)).to(group.device)
    is_synced = bool(replica.module(x).abs().sum() > 0.1)  # Alone, equal rows become 0.
    assert is_synced == ((given or saved) != "local")


@several_ranks
@pytest.mark.parametrize("with_grad", [False, True])
def test_a_forward_on_one_rank_alone_never_pairs_with_the_others_step(with_grad):
    group = allstep.Group.from_environment(device="cpu")  # A mismatch ends a group.
    replica = allstep.Replica(group, network())
    (x,) = batches(1)
    with pytest.raises(allstep.MismatchError, match=r'(?s)BatchNorm layer.*eval\(\).*"local"'):
        if group.rank == 0:
            with torch.set_grad_enabled(with_grad):
                replica.module(x)
        run(replica, x)


@several_ranks
def test_samples_that_the_others_gradient_cannot_reach_are_an_error(group):
    replica, _ = pair(group, network())
    x = batches(1)[0].to(group.device)
    loss = loss_of(replica.module, x)
    message = "does not depend on a BatchNorm" if group.rank == 0 else "failed on rank 0"
    with pytest.raises(allstep.Error, match=message):
        replica.backward(replica.module[0](x).mean() if group.rank == 0 else loss, len(x))


@several_ranks
def test_a_rank_that_gives_up_within_forward_leaves_the_group_usable(group):
    replica, reference = pair(group, network(track_running_stats=False))
    x = batches(1)[0].to(group.device)
    replica.begin_step(len(x), 1)
    with pytest.raises(allstep.Error, match=r"add up to|failed on rank 0"):
        if group.rank == 0:
            replica.module[:2](x)
            replica.skip()
        else:
            run(replica, x)
    assert_exact(replica, reference, batches(3))


@several_ranks
def test_a_scripted_layer_is_refused_unless_it_may_be_local(cpu_group):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        model = torch.jit.script(network())
    with pytest.raises(allstep.Error, match=r'layer 1 is scripted.*"local"'):
        allstep.Replica(cpu_group, model)
    run(allstep.Replica(cpu_group, model, batch_norm="local"), *batches(1))
