import copy
import types
from unittest import mock

import allstep
import pytest
import torch
from support import standin
from torch import nn
from torch.nn.modules import _functions
from torch.utils.checkpoint import checkpoint


class Remembers(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("rows", torch.zeros(1, 2))

    def forward(self, x):
        self.rows = x.clone()
        return super().forward(x)


@pytest.mark.several_ranks
def test_a_buffer_that_forward_resizes_is_followed_or_named(group):
    model, x = Remembers(), torch.randn(9, 2).to(group.device)
    model.register_buffer("cache", torch.zeros(group.rank), persistent=False)
    replica = allstep.Replica(group, model)
    with torch.inference_mode():
        model(x[:2])
    if group.rank == 1:
        replica.backward(model(x[:3]).sum(), 3)
    else:
        replica.skip()
    assert model.rows.equal(x[:3])
    assert len(model.cache) == group.rank
    with pytest.raises(allstep.Error, match=r"buffer rows .*\n  rank 0 has Float\[1, 2\]"):
        replica.backward(model(x[: 1 + group.rank]).sum(), 1)


class CallsItsBase(nn.BatchNorm1d):
    def forward(self, x, gain=2):
        return super().forward(x).tanh() * gain


class CallsTheFunction(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.PReLU()

    def forward(self, x):
        running = self.running_mean, self.running_var
        return self.act(nn.functional.batch_norm(x, *running, self.weight, None, self.training))


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - x.mean(0)) / x.std(0)


def shares_of(group, rows):
    """Uneven ones, and ones that leave the first or the last rank without samples."""
    others = group.size - 1
    if others == 0:
        return [slice(None)] * 2
    return [
        slice(group.rank, None, group.size),
        slice(group.rank - 1, None, others) if group.rank > 0 else slice(0),
        slice(group.rank, None, others) if group.rank < others else slice(0),
        slice(0, 1) if group.rank == 0 else slice(group.rank, rows, others),
    ]


def assert_like_one_process(group, model, x, forward=lambda model, x: model(x), tolerance=1e-9):
    model = model.to(group.device)
    reference = copy.deepcopy(model).cpu().double()
    model = allstep.SyncBatchNorm.convert(group, model)
    replica = allstep.Replica(group, model, bucket_mb=1e-5)
    for share in shares_of(group, len(x)):
        model.zero_grad()
        reference.zero_grad()
        reference(x.double()).sin().mean().backward()
        mine = x[share].to(group.device)
        replica.backward(forward(model, mine).sin().mean(), len(mine))
        ours, theirs = (
            [*(p.grad for p in it.parameters() if p.grad is not None), *it.buffers()]
            for it in (model, reference)
        )
        for one, other in zip(ours, theirs, strict=True):
            torch.testing.assert_close(
                one.cpu().double(), other.double(), rtol=tolerance, atol=tolerance
            )
    return model


def test_convert_keeps_subclasses_hooks_and_sharing(group):
    shared = nn.BatchNorm1d(4)
    shared.register_forward_hook(lambda module, inputs, output: output * 3)
    layers = nn.Linear(3, 4), CallsItsBase(4), shared, CallsTheFunction(4), shared
    model = assert_like_one_process(
        group, nn.Sequential(*layers).double(), torch.randn(7, 3).double()
    )
    assert all(isinstance(layer, allstep.SyncBatchNorm) for layer in model[1:])
    assert isinstance(model[1], CallsItsBase)
    assert model[2] is model[4]


def test_convert_says_what_it_leaves(group):
    model = nn.ModuleDict({"a": ByHand(2), "b": nn.LazyBatchNorm1d(), "c": nn.InstanceNorm1d(2)})
    with pytest.warns(UserWarning, match=r"share:\n  b \(Lazy.*converting$"):
        allstep.SyncBatchNorm.convert(group, model)
    with pytest.warns(UserWarning, match=r"ByHand.forward\(\) has not called batch_norm"):
        model["a"](torch.randn(3, 2))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
@pytest.mark.parametrize("layout", ["rows", "channels last", "transposed"])
def test_any_options_and_layout_with_empty_shares(group, options, layout):
    class Laid(nn.Module):
        def forward(self, x):
            if layout == "channels last":
                return x.contiguous(memory_format=torch.channels_last)
            return x.transpose(2, 3) if layout == "transposed" else x.flatten(1)[:, :4]

    norm = (nn.BatchNorm1d if layout == "rows" else nn.BatchNorm2d)(4, **options)
    model = nn.Sequential(nn.Linear(2, 2), Laid(), norm).double()
    assert_like_one_process(group, model, torch.randn(7, 4, 3, 2).double() + 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precisions(group, dtype):
    model = nn.Sequential(nn.BatchNorm1d(3)).to(dtype)
    x = torch.randn(7, 3, 101).to(dtype)
    assert_like_one_process(group, model, x, tolerance=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_empty_shares(group, reentrant):
    def forward(model, x):
        def outer(hidden):
            return model[2:4](checkpoint(model[1], hidden, use_reentrant=reentrant))

        return model[4](checkpoint(outer, model[0](x), use_reentrant=reentrant))

    # Running statistics would be updated again by each recomputation.
    norms = [nn.BatchNorm1d(4, track_running_stats=False) for _ in range(2)]
    model = nn.Sequential(nn.Linear(3, 4), norms[0], nn.Tanh(), norms[1], nn.Linear(4, 1))
    assert_like_one_process(group, model.double(), torch.randn(7, 3).double(), forward)


def test_buckets_wait_for_a_recomputation_that_an_empty_share_starts_later(group):
    def forward(model, x):
        return model[3](checkpoint(model[1:3], model[0](x), use_reentrant=False))

    norm = nn.BatchNorm1d(4, track_running_stats=False)
    model = nn.Sequential(nn.Linear(3, 4), norm, nn.Tanh(), nn.Linear(4, 1))
    assert_like_one_process(group, model.double(), torch.randn(7, 3).double(), forward)


def test_a_batch_that_is_empty_on_all_ranks_leaves_the_running_statistics(group):
    norm = allstep.SyncBatchNorm(group, 3).to(group.device)
    norm(torch.zeros(0, 3, device=group.device))
    assert [norm.running_mean.tolist(), norm.running_var.tolist()] == [[0] * 3, [1] * 3]


@pytest.mark.several_ranks
def test_two_layers_of_one_width_never_mix(cpu_group):
    for pair in (
        lambda group: [allstep.SyncBatchNorm(group, 3) for _ in range(2)],
        lambda group: [norm := allstep.SyncBatchNorm(group, 3), copy.deepcopy(norm)],
    ):
        group = allstep.Group.from_environment(device="cpu")  # A mismatch ends a group.
        with pytest.raises(allstep.MismatchError, match="BatchNorm layer number 1"):
            pair(group)[group.rank % 2](torch.randn(4, 3))

    if cpu_group.rank == 0:
        allstep.SyncBatchNorm(cpu_group, 3)
    replica = allstep.Replica(cpu_group, allstep.SyncBatchNorm(cpu_group, 3))
    assert replica.module(torch.ones(4, 3)).equal(torch.zeros(4, 3))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_on_a_device_it_launches_no_more_than_torchs_and_never_waits(group, momentum):
    if not standin.is_standin(group.device):
        pytest.skip("only the stand-in device counts launches")
    norm = allstep.SyncBatchNorm(group, 4, momentum=momentum).to(group.device)
    x = torch.randn(5, 4, 3, 3).to(group.device).requires_grad_()

    def count(layer, rows):
        push = torch.ones_like(rows)
        counter = standin.Counter()
        gradients = torch.autograd.grad(layer(rows), [rows, norm.weight, norm.bias], push)
        return counter.launches, counter.host_waits, [it.cpu() for it in gradients]

    # torch's own function, whose collectives cost nothing here, on ranks that all have x.
    def gather(output, mine, *_, **__):
        nonlocal gathered
        gathered = standin.Counter()
        output.view(group.size, -1).copy_(mine)
        gathered = gathered.launches

    def torchs(rows):
        norm.num_batches_tracked.add_(1)
        factor = 1 / norm.num_batches_tracked.item() if momentum is None else momentum
        tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
        peers = types.SimpleNamespace(_get_backend_name=lambda: "nccl")
        return _functions.SyncBatchNorm.apply(rows, *tensors, norm.eps, factor, peers, group.size)

    gathered = 0
    collectives = {"all_gather_single": gather, "all_gather_into_tensor": gather}
    with mock.patch.multiple(torch.distributed, create=True, all_reduce=mock.Mock(), **collectives):
        their_launches, their_waits, theirs = count(torchs, x)
    launches, waits, ours = count(norm, x)
    assert launches <= their_launches - gathered
    assert waits == 0 < their_waits
    torch.testing.assert_close(ours[1:], theirs[1:])
    assert count(norm, x[: group.rank])[1] == 0
