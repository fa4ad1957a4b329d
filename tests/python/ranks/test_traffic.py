"""How gradients travel: the buckets' sizes, the wire's type, and graphs cut for them."""

import copy

import allstep
import pytest
import torch
from support.twins import MODES, Twins, batch
from torch import nn

MEBIBYTE = 1 << 20


@pytest.mark.several_ranks
def test_chosen_buckets_start_small_and_end_small(cpu_group):
    sizes = [MEBIBYTE // 8] * 320
    model = nn.ParameterList(torch.zeros(size // 4) for size in sizes)
    buckets = allstep.Replica(cpu_group, model)._overlapping_bucket_bytes()
    in_eighths = [size // sizes[0] for size in buckets]
    assert in_eighths[0] == 8
    assert max(in_eighths) == 20
    assert in_eighths[1:] == sorted(in_eighths[1:], reverse=True)
    assert in_eighths[-1] <= 4


@pytest.mark.several_ranks
def test_a_short_first_bucket_is_followed_by_a_small_one(cpu_group):
    half = MEBIBYTE // 2
    model = nn.ParameterList(torch.zeros(halves * half // 4) for halves in [4] * 20 + [1])
    buckets = allstep.Replica(cpu_group, model)._overlapping_bucket_bytes()
    assert [size // half for size in buckets[:3]] == [1, 4, 8]


@pytest.mark.several_ranks
def test_nothing_waits_in_the_bucket_of_a_large_last_gradient(cpu_group):
    model = nn.ParameterList(torch.zeros(size // 4) for size in (8 * MEBIBYTE, MEBIBYTE // 2))
    buckets = allstep.Replica(cpu_group, model)._overlapping_bucket_bytes()
    assert [size // (MEBIBYTE // 2) for size in buckets] == [1, 16]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.several_ranks
def test_a_bfloat16_wire_rounds_each_share_and_their_sum(group, mode):
    twins = Twins(group, mode, wire="bfloat16")
    x = batch(0, group.device)
    twins.model.zero_grad()
    twins.replica.backward(twins.model(twins.share()), len(twins.share()))
    shares = []
    for rank in range(group.size):
        rows = x[rank :: group.size]
        loss = twins.twin(rows) * len(rows) / len(x)
        shares.append(torch.autograd.grad(loss, twins.twin.body.weight)[0].cpu())
    rounded = sum(share.bfloat16().float() for share in shares).bfloat16().double()
    assert not rounded.equal(sum(shares))

    twins.twin.body.weight.grad = rounded.to(group.device)
    twins.update()
    assert twins.model.body.weight.allclose(twins.twin.body.weight, rtol=0, atol=1e-9)
    twins.train(4)
    for weights in map(group.all_gather, (p.detach() for p in twins.model.parameters())):
        assert weights.equal(weights[:1].expand_as(weights))


@pytest.mark.parametrize("wire", ["float16", torch.int8, 16])
def test_another_wire_is_refused(group, wire):
    with pytest.raises((allstep.Error, ValueError), match=r"wire.*bfloat16"):
        allstep.Replica(group, nn.Linear(2, 2), wire=wire)


@pytest.mark.several_ranks
def test_compiled_graphs_end_where_buckets_do(group):
    graphs = []

    def backend(graph, inputs):
        graphs.append(sum(x.numel() for x in inputs if x.shape[-1] == 16 == x.shape[0]))
        return graph

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, dtype=torch.float64) for _ in range(6)))
    twin = copy.deepcopy(model).to(group.device)
    layer = 16 * 17
    replica = allstep.Replica(group, model, bucket_mb=2 * layer * 8 / MEBIBYTE)
    forward = replica.compile(backend=backend, fullgraph=True)
    x = batch(0, group.device).repeat(1, 4)
    rows = x[group.rank :: group.size]
    replica.backward(forward(rows).square().mean(), len(rows))
    twin(x).square().mean().backward()
    assert graphs == [2 * layer] * 3
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.grad.allclose(theirs.grad, rtol=0, atol=1e-12)
