"""Losses that are read, under accumulation, beside given weights, and in a closure."""

import allstep
import pytest
import torch
from support import standin
from support.losses import Pair, cut, draw_batch
from torch.nn import functional as F


def tokens(m, b):
    return F.cross_entropy(m.logits(b), b.some_labels, label_smoothing=0.1)


def samples(m, b):
    return F.mse_loss(m.guess(b), b.y)


def masked(m, b):
    return ((m.guess(b) - b.y).square() * b.mask).sum() / b.mask.sum()


def summed(m, b):
    return F.l1_loss(m.box(b), b.y, reduction="sum")


def penalty(m, b):
    return 0.1 * sum(p.square().sum() for p in m.parameters())


def adding(*terms):
    return lambda m, b: sum(term(m, b) for term in terms)


@pytest.fixture
def sizes(group):
    return [5 + 3 * rank for rank in range(group.size)]


def micro_batches(pair, batch, sizes):
    """Rank r has r + 2 of them, of different sizes."""
    share, count = pair.own(batch, sizes), pair.group.rank + 2
    return cut(share, [1] * (count - 1) + [len(share) - count + 1])


def accumulate(pair, loss, batch, sizes, totals=None):
    parts = micro_batches(pair, batch, sizes)
    pair.replica.begin_step(totals, len(parts)) if totals else pair.replica.begin_step(len(parts))
    for part in parts:
        pair.replica.backward(loss(pair.model, part))


@pytest.mark.parametrize(
    "terms",
    [
        [tokens],
        [masked, penalty],
        [summed],
        [summed, penalty],
        [samples, lambda m, b: F.cross_entropy(m.logits(b), b.labels), penalty],
    ],
)
def test_accumulation_needs_no_totals_while_the_counts_stay_in_proportion(group, sizes, terms):
    pair = Pair(group)
    for seed in range(5):
        batch = draw_batch(sum(sizes), seed)
        pair.model.zero_grad(set_to_none=seed != 2)
        accumulate(pair, adding(*terms), batch, sizes)
        pair.assert_same(adding(*terms), batch)


@pytest.mark.parametrize("sharding", ["off", "on"])
def test_the_late_factor_reaches_clipping_and_the_update(group, sizes, sharding):
    pair = Pair(group)
    ours = allstep.SGD(pair.replica, lr=0.1, momentum=0.9, sharding=sharding)
    theirs = torch.optim.SGD(pair.twin.parameters(), lr=0.1, momentum=0.9)
    for seed in range(4):
        batch = draw_batch(sum(sizes), seed)
        ours.zero_grad(), theirs.zero_grad()
        accumulate(pair, tokens, batch, sizes)
        tokens(pair.twin, batch).backward()
        assert pair.replica.last_step.weights == [(batch.some_labels >= 0).sum()]
        if seed % 2:
            norm = torch.nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.1)
            torch.testing.assert_close(pair.replica.clip_grad_norm(0.1).cpu(), norm)
        ours.step(), theirs.step()
    found = {name: value.cpu() for name, value in pair.model.state_dict().items()}
    torch.testing.assert_close(found, pair.twin.state_dict(), rtol=0, atol=1e-12)


def test_counts_out_of_proportion_are_refused_unless_their_totals_are_declared(group, sizes):
    pair, batch, loss = Pair(group), draw_batch(sum(sizes)), adding(tokens, masked, penalty)
    with pytest.raises(allstep.Error, match="no single factor can mend that.*begin_step"):
        accumulate(pair, loss, batch, sizes)
    assert pair.replica.steps == 0 and pair.model.body.weight.grad is None
    share = pair.own(batch, sizes)
    accumulate(pair, loss, batch, sizes, [(share.some_labels >= 0).sum(), share.mask.sum()])
    pair.assert_same(loss, batch)


def test_counts_that_fall_out_of_proportion_later_are_refused_too(group, sizes):
    pair, loss = Pair(group), adding(tokens, samples)
    with pytest.raises(allstep.Error, match="no single factor can mend that"):
        for step in range(8):
            batch = draw_batch(sum(sizes))
            batch.some_labels = batch.labels.clone()
            batch.some_labels[-1] = -100 if step == 5 else 0
            pair.model.zero_grad()
            accumulate(pair, loss, batch, sizes)
    assert pair.replica.steps == (5 if group.device.type == "cpu" else 7)


def test_a_sum_beside_a_mean_needs_the_mean_s_total(group, sizes):
    pair, batch, loss = Pair(group), draw_batch(sum(sizes)), adding(summed, samples)
    with pytest.raises(allstep.Error, match="needs its total in advance"):
        accumulate(pair, loss, batch, sizes)
    accumulate(pair, loss, batch, sizes, [3 * sizes[group.rank]])
    pair.assert_same(loss, batch)


def test_the_late_factor_is_never_applied_to_an_earlier_gradient(group, sizes):
    pair, batch = Pair(group), draw_batch(sum(sizes))
    accumulate(pair, samples, batch, sizes)
    with pytest.raises(allstep.Error, match="an earlier gradient.*zero_grad"):
        accumulate(pair, samples, batch, sizes)


def test_what_is_wrong_with_a_later_micro_batch_is_told_to_all_ranks(group, sizes):
    pair = Pair(group)
    parts = micro_batches(pair, draw_batch(sum(sizes)), sizes)
    with pytest.raises(allstep.Error, match="(?s)factor that differs.*rank 0 has MseLoss.* 0.5"):
        pair.replica.begin_step(len(parts))
        for part in parts:
            factor = 0.5 if group.rank == 0 and part is parts[-1] else 0.25
            pair.replica.backward(samples(pair.model, part) * factor)


def test_given_weights_need_no_declared_totals_and_ranks_need_no_micro_batch(group, sizes):
    pair, shares = Pair(group), [0, *sizes[1:]] if group.size > 1 else sizes
    batch = draw_batch(sum(shares))
    parts = micro_batches(pair, batch, shares) if shares[group.rank] else []
    pair.replica.begin_step(len(parts))
    for part in parts:
        pair.replica.backward(samples(pair.model, part), len(part))
    pair.assert_same(samples, batch)


@pytest.mark.several_ranks
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (tokens, "not in proportion"),
        (adding(samples, masked), "not in proportion"),
        (summed, "it is a sum"),
    ],
)
def test_a_weight_that_contradicts_the_graph_is_an_error(group, sizes, loss, message):
    pair = Pair(group)
    share = pair.own(draw_batch(sum(sizes)), sizes)
    with pytest.raises(allstep.Error, match=f"(?s){message}.*rank 0 gave weight 5 to .*Leave"):
        pair.replica.backward(loss(pair.model, share), len(share))
    assert pair.replica.steps == 0


def test_a_weight_is_obeyed_where_it_is_not_checked(group, sizes):
    def by_samples(m, b):
        return sum(masked(m, share) * len(share) for share in cut(b, sizes)) / len(b)

    pair, batch = Pair(group, check_weights=False), draw_batch(sum(sizes))
    share = pair.own(batch, sizes)
    pair.replica.backward(masked(pair.model, share), len(share))
    pair.assert_same(by_samples, batch)


def rmse_of_each(m, b):
    return torch.stack([F.mse_loss(m.guess(b[[i]]), b.y[[i]]).sqrt() for i in range(len(b))]).mean()


@pytest.mark.parametrize("recipe", ["elements", "sum", "penalty", "gathered", "loop", "hidden"])
def test_the_recipes_for_weights_hold(group, sizes, recipe):
    def rmse(m, b, gather=lambda rows: rows):
        return gather((m.guess(b) - b.y).square()).mean().sqrt()

    def hidden(m, b):
        return ((m.guess(b) - b.y).square() * (b.y / b.y.sum())).sum()

    pair, batch = Pair(group), draw_batch(sum(sizes))
    m, b = pair.model, pair.own(batch, sizes)
    whole, given = {
        "elements": (samples, lambda: (samples(m, b), len(b))),
        "sum": (summed, lambda: (summed(m, b) * group.size, 1)),
        "penalty": (adding(masked, penalty), lambda: (masked(m, b) + penalty(m, b), b.mask.sum())),
        "gathered": (
            rmse,
            lambda: (rmse(m, b, lambda x: allstep.gather_with_grad(group, x)[0]), 1),
        ),
        "loop": (rmse_of_each, lambda: (rmse_of_each(m, b), len(b))),
        "hidden": (hidden, lambda: (hidden(m, b), b.y.sum())),
    }[recipe]
    pair.replica.backward(*given())
    pair.assert_same(whole, batch)


def test_some_terms_may_have_a_weight_and_others_be_read(group, sizes):
    pair, batch = Pair(group), draw_batch(sum(sizes))
    share = pair.own(batch, sizes)
    pair.replica.backward(
        [(rmse_of_each(pair.model, share), len(share)), tokens(pair.model, share)]
    )
    pair.assert_same(adding(rmse_of_each, tokens), batch)


@pytest.mark.several_ranks
def test_a_weight_on_only_some_ranks_is_refused(group, sizes):
    pair = Pair(group)
    share = pair.own(draw_batch(sum(sizes)), sizes)
    with pytest.raises(allstep.Error, match="some ranks give a weight"):
        pair.replica.backward(samples(pair.model, share), len(share) if group.rank else None)


def test_a_line_search_follows_one_process(group, sizes):
    pair, loss = Pair(group), adding(tokens, masked, penalty)
    batch = draw_batch(sum(sizes))

    def fit(model, rows, backward):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            backward(own := loss(model, rows))
            return own

        return [optimizer.step(closure).item() for _ in range(2)]

    found = fit(pair.model, pair.own(batch, sizes), pair.replica.backward)
    assert found == pytest.approx(fit(pair.twin, batch, torch.Tensor.backward), abs=1e-9)
    weights = {name: value.cpu() for name, value in pair.model.state_dict().items()}
    torch.testing.assert_close(weights, pair.twin.state_dict(), rtol=0, atol=1e-9)


if standin.PLUGIN:

    @pytest.mark.parametrize("accumulates", [False, True])
    def test_counts_stay_on_the_device(group, sizes, accumulates):
        pair = Pair(group)
        optimizer = allstep.AdamW(pair.replica)
        share = pair.own(draw_batch(sum(sizes)), sizes)

        def step():
            optimizer.zero_grad()
            if accumulates:
                pair.replica.begin_step(2)
                for _ in range(2):
                    pair.replica.backward(masked(pair.model, share) + penalty(pair.model, share))
            else:
                plain = F.cross_entropy(pair.model.logits(share), share.some_labels)
                pair.replica.backward(plain + masked(pair.model, share) * share.y.new_ones(()))
            optimizer.step()
            return pair.replica.last_step.loss

        for _ in range(4):
            step()
        counter = standin.Counter()
        assert all(step().device == group.device for _ in range(3))
        assert counter.host_waits == 0
