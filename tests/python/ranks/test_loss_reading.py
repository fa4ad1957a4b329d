"""backward(loss) gives one process's gradient and loss, or all ranks refuse it."""

import random

import allstep
import pytest
import torch
from support.losses import CLASSES, Heads, Pair, draw_batch, total_of
from torch.nn import functional as F


def errors(m, b):
    return (m.guess(b) - b.y).square()


def per_sample(m, b):
    return F.cross_entropy(m.logits(b), b.labels, reduction="none")


def signs(b):
    return b.has_box.double() * 2 - 1


def boxes(m, b, **options):
    return F.smooth_l1_loss(m.box(b)[b.has_box], b.y[b.has_box], **options)


def soft(b):
    return b.x[:, [0, 1, 2, 3, 0]].softmax(1)


REDUCIBLE = {
    "cross-entropy": lambda m, b, r: F.cross_entropy(m.logits(b), b.labels, reduction=r),
    "ignored": lambda m, b, r: F.cross_entropy(m.logits(b), b.some_labels, reduction=r),
    "class weights": lambda m, b, r: F.cross_entropy(
        m.logits(b), b.some_labels, m.class_weights, reduction=r
    ),
    "smoothing": lambda m, b, r: F.cross_entropy(
        m.logits(b), b.some_labels, m.class_weights, reduction=r, label_smoothing=0.1
    ),
    "pixels": lambda m, b, r: F.cross_entropy(
        m.logits(b)[:, :, None] * b.y[:, None], b.labels[:, None].where(b.mask, -100), reduction=r
    ),
    "soft targets": lambda m, b, r: F.cross_entropy(m.logits(b), soft(b), reduction=r),
    "mse": lambda m, b, r: F.mse_loss(m.guess(b), b.y, reduction=r),
    "l1": lambda m, b, r: F.l1_loss(m.guess(b), b.y, reduction=r),
    "huber": lambda m, b, r: F.huber_loss(m.guess(b), b.y, reduction=r, delta=0.3),
    "boxes": lambda m, b, r: boxes(m, b, reduction=r),
    "bce": lambda m, b, r: F.binary_cross_entropy(m.guess(b).sigmoid(), b.y, reduction=r),
    "bce with logits": lambda m, b, r: F.binary_cross_entropy_with_logits(
        m.guess(b), b.y, b.y, reduction=r
    ),
    "soft margin": lambda m, b, r: F.soft_margin_loss(m.guess(b)[:, 0], signs(b), reduction=r),
    "multi-margin": lambda m, b, r: F.multi_margin_loss(m.logits(b), b.labels, reduction=r),
    "multi-label margin": lambda m, b, r: F.multilabel_margin_loss(
        m.guess(b), b.mask.long() * 2 - 1, reduction=r
    ),
    "multi-label soft margin": lambda m, b, r: F.multilabel_soft_margin_loss(
        m.guess(b), b.y, reduction=r
    ),
    "poisson": lambda m, b, r: F.poisson_nll_loss(m.guess(b), b.y, reduction=r),
    "gaussian": lambda m, b, r: F.gaussian_nll_loss(m.guess(b), b.y, m.box(b).exp(), reduction=r),
    "hinge": lambda m, b, r: F.hinge_embedding_loss(m.guess(b)[:, 0], signs(b), reduction=r),
    "cosine": lambda m, b, r: F.cosine_embedding_loss(m.guess(b), b.y, signs(b), reduction=r),
    "ranking": lambda m, b, r: F.margin_ranking_loss(
        m.guess(b)[:, 0], m.box(b)[:, 1], signs(b), reduction=r
    ),
    "triplet": lambda m, b, r: F.triplet_margin_loss(m.guess(b), b.y, m.box(b), reduction=r),
}

MEANS = {
    **{name: lambda m, b, loss=loss: loss(m, b, "mean") for name, loss in REDUCIBLE.items()},
    "batchmean": lambda m, b: F.kl_div(m.logits(b).log_softmax(1), soft(b), reduction="batchmean"),
    "of samples": lambda m, b: per_sample(m, b).mean(),
    "of row sums": lambda m, b: errors(m, b).sum(1).mean(),
    "of columns": lambda m, b: errors(m, b).mean(0).sum(),
    "masked": lambda m, b: (errors(m, b) * b.mask).sum() / b.mask.sum(),
    "masked and clamped": lambda m, b: (errors(m, b) * b.mask).sum() / b.mask.sum().clamp(min=1),
    "masked within": lambda m, b: (errors(m, b) * b.mask / b.mask.sum()).sum(),
    "selected": lambda m, b: errors(m, b)[b.mask].mean(),
    "over the rows": lambda m, b: errors(m, b).sum() / len(b),
    "boxes over the rows": lambda m, b: boxes(m, b, reduction="sum") / len(b),
    "weighted": lambda m, b: per_sample(m, b).dot(b.y[:, 0]) / b.y[:, 0].sum(),
    "learnt noise": lambda m, b: (errors(m, b).mean(0) / m.noise.exp() + m.noise).sum(),
    "learnt factor": lambda m, b: per_sample(m, b).mean() * m.noise[0].exp() - m.noise[0],
}
SUMS = {
    **{f"sum of {n}": lambda m, b, loss=loss: loss(m, b, "sum") for n, loss in REDUCIBLE.items()},
    "sum of row means": lambda m, b: errors(m, b).mean(1).sum(),
    "squared norm": lambda m, b: (m.guess(b) - b.y).norm() ** 2,
}
PENALTIES = {
    "l2": lambda m, b: sum(p.square().sum() for p in m.parameters()),
    "norms": lambda m, b: torch.stack([p.norm() for p in m.parameters()]).norm(),
    "mean of weights": lambda m, b: m.body.weight.abs().mean(),
    "distance": lambda m, b: (m.body.weight - m.anchor).square().sum(),
    "orthogonality": lambda m, b: (m.body.weight @ m.body.weight.T).triu(1).square().sum(),
}
USUAL = MEANS | SUMS | PENALTIES

NOT_LINEAR = {
    "rmse": lambda m, b: F.mse_loss(m.guess(b), b.y).sqrt(),
    "dice": lambda m, b: 1 - (m.guess(b).exp() * b.y).sum() / (m.guess(b).exp().sum() + 1),
    "dice of each channel": lambda m, b: (1 / m.guess(b).exp()[..., None].sum((0, 2))).mean(),
    "product": lambda m, b: errors(m, b).mean() * per_sample(m, b).mean(),
    "norm": lambda m, b: (m.guess(b) - b.y).norm(),
    "worst": lambda m, b: errors(m, b).max(),
}
DOUBTFUL = {
    "centred": lambda m, b: (m.guess(b) - m.guess(b).mean(0)).square().mean(),
    "matched means": lambda m, b: F.mse_loss(m.guess(b).mean(0), b.y.mean(0)),
    "mean of column sums": lambda m, b: errors(m, b).sum(0).mean(),
    "over a constant": lambda m, b: errors(m, b).sum() / 100,
    "over the columns": lambda m, b: errors(m, b).sum() / 3,
    "times the rows": lambda m, b: errors(m, b).mean() * len(b),
    "times the inverse rows": lambda m, b: errors(m, b).sum() * (1 / len(b)),
    "over a plain count": lambda m, b: boxes(m, b, reduction="sum") / max(int(b.has_box.sum()), 1),
    "normalised factors": lambda m, b: (per_sample(m, b) * b.y[:, 0].softmax(0)).sum(),
    "scaled by itself": lambda m, b: errors(m, b).mean() * errors(m, b).mean().item(),
    "penalty over the rows": lambda m, b: (errors(m, b).sum() + m.noise.norm()) / len(b),
    "loop": lambda m, b: torch.stack(
        [errors(m, b[[row]])[:, : 1 + int(b.mask[row, 1:].sum())].mean() for row in range(len(b))]
    ).mean(),
    "only with boxes": lambda m, b: boxes(m, b) if b.has_box.any() else m.box(b).sum() * 0,
    "custom": lambda m, b: Opaque.apply(errors(m, b)),
}


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.shape = values.shape
        return values.mean()

    @staticmethod
    def backward(context, gradient):
        return gradient.expand(context.shape) / context.shape.numel()


@pytest.fixture
def sizes(group):
    return [2 + 3 * rank for rank in range(group.size)]


@pytest.mark.parametrize("name", USUAL)
def test_a_usual_loss_needs_no_weight(group, sizes, name):
    pair = Pair(group)
    for seed, shares in enumerate([sizes, [4] * group.size, [1] * group.size, [*sizes[1:], 0]]):
        if sum(shares):
            batch = draw_batch(sum(shares), seed)
            pair.step(USUAL[name], batch, shares, skips=True)
            pair.assert_same(USUAL[name], batch)


@pytest.mark.parametrize("name", ["ignored", "smoothing", "masked", "learnt noise", "sum of mse"])
def test_a_rank_may_pass_the_loss_of_no_samples(group, sizes, name):
    def loss(m, b):
        return USUAL[name](m, b) + 0.1 * PENALTIES["l2"](m, b)

    pair, shares = Pair(group), [0, *sizes[1:]] if group.size > 1 else sizes
    batch = draw_batch(sum(shares))
    pair.step(loss, batch, shares)
    pair.assert_same(loss, batch)


def random_loss(draw, forms):
    names = draw.sample(sorted(forms), draw.randint(1, 4))
    factors = [draw.choice([1, 0.3, -1.7, 2.5]) for _ in names]
    join = draw.choice(["add", "sum", "stack", "in place", "list", "dict"])
    divisor = draw.choice([1.0, 1.0, 0.7])

    def loss(m, b):
        terms = [forms[name](m, b) * factor for name, factor in zip(names, factors, strict=True)]
        if join in ("list", "dict"):
            return terms if join == "list" else dict(zip(names, terms, strict=True))
        total = {"stack": lambda: torch.stack(terms).sum(), "sum": lambda: sum(terms)}.get(
            join, lambda: terms[0].clone()
        )()
        for term in terms[1:] if join in ("add", "in place") else []:
            total = total + term if join == "add" else total.add_(term)
        return total * divisor

    return loss, f"{join} of {names} times {factors} and {divisor}"


@pytest.mark.parametrize("seed", range(6))
def test_random_losses_are_exact_or_refused_and_usual_ones_are_exact(group, seed):
    draw = random.Random(seed)
    unusual = {**NOT_LINEAR, **DOUBTFUL}
    outcomes = set()
    for trial in range(25):
        is_usual = trial % 2 == 0
        forms = USUAL if is_usual else unusual | dict(draw.sample(sorted(USUAL.items()), 12))
        loss, description = random_loss(draw, forms)
        pair = Pair(group)
        for step in range(2):
            shares = draw.sample(range(0 if step else 1, 9), group.size)
            batch = draw_batch(sum(shares) or 1, draw.randrange(1000))
            try:
                pair.step(loss, batch, shares if sum(shares) else [1], skips=True)
            except allstep.Error as error:
                assert not is_usual, f"{description}: {error}"
                assert "would not give one process's gradient" in str(error)
                outcomes.add("refused")
                break
            try:
                expected = pair.assert_gradients(loss, batch)
                found = pair.replica.last_step.loss.cpu()
                torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)
                outcomes.add("exact")
            except allstep.Error as error:
                assert "the global loss is not known" in str(error)
                assert not description.startswith(("list", "dict")), description
            except AssertionError as error:
                raise AssertionError(f"{description} on {shares}") from error
    assert outcomes == ({"exact", "refused"} if group.size > 1 else {"exact"})


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_doubtful_loss_is_exact_or_refused_on_even_shares_too(group, sizes, name):
    for shares in (sizes, [2] * group.size, [4] * group.size):
        pair, batch = Pair(group), draw_batch(sum(shares), seed=3)
        try:
            pair.step(DOUBTFUL[name], batch, shares)
        except allstep.Error as error:
            assert group.size > 1 and "rank 0 has " in str(error)
        else:
            pair.assert_same(DOUBTFUL[name], batch)


@pytest.mark.several_ranks
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_a_loss_that_is_not_linear_is_refused_with_or_without_a_weight(group, sizes, name):
    pair, batch = Pair(group), draw_batch(sum(sizes))
    share = pair.own(batch, sizes)
    for weight in (None, len(share)):
        with pytest.raises(allstep.Error, match="(?s)depends on the split.*gather_with_grad"):
            pair.replica.backward(NOT_LINEAR[name](pair.model, share), weight)
        assert pair.replica.steps == 0 and pair.model.body.weight.grad is None
    pair.step(MEANS["mse"], batch, sizes)
    pair.assert_same(MEANS["mse"], batch)


@pytest.mark.several_ranks
def test_a_refusal_shows_what_each_rank_has_read(group, sizes):
    pair = Pair(group)
    with pytest.raises(allstep.Error) as refusal:
        pair.step(
            lambda m, b: F.mse_loss(m.guess(b), b.y) + 0.5 * (errors(m, b).sum() / 7),
            draw_batch(sum(sizes)),
            sizes,
        )
    assert "rank 0 has MseLoss(mean of 6) + Sum([2, 3]) / 7 * 0.5\n" in str(refusal.value)
    assert "rank 1 has MseLoss(mean of 15) + Sum([5, 3]) / 7 * 0.5\n" in str(refusal.value)
    assert "backward(loss, weight)" in str(refusal.value)


@pytest.mark.parametrize("name", ["times the rows", "times the inverse rows", "over a plain count"])
def test_what_uneven_shares_have_shown_holds_for_even_ones(group, sizes, name):
    pair = Pair(group)
    for shares in (sizes, [2] * group.size, [1] * group.size):
        batch = draw_batch(sum(shares))
        batch.has_box[:] = True
        pair.step(DOUBTFUL[name], batch, shares)
        pair.assert_same(DOUBTFUL[name], batch)


def detection(m, b, divisor):
    """As in an R-CNN, which samples as many boxes in each image, of which some are positive."""
    return {
        "class": F.binary_cross_entropy_with_logits(m.logits(b), soft(b)),
        "box": boxes(m, b, reduction="sum") / divisor,
    }


@pytest.mark.parametrize("join", [dict, total_of])
def test_a_sum_over_some_items_may_be_divided_by_the_count_of_another_term(group, join):
    def loss(m, b):
        return join(detection(m, b, CLASSES * len(b)))

    pair, batch = Pair(group), draw_batch(4 * group.size)
    pair.step(loss, batch, [4] * group.size)
    pair.assert_gradients(loss, batch)


@pytest.mark.several_ranks
def test_such_a_sum_over_any_other_number_is_refused(group):
    batch = draw_batch(4 * group.size)
    with pytest.raises(allstep.Error, match="may be a count or a constant"):
        Pair(group).step(lambda m, b: detection(m, b, 21), batch, [4] * group.size)


@pytest.mark.several_ranks
def test_a_constant_under_any_other_sum_is_not_taken_for_the_count_of_another_term(group):
    def loss(m, b):
        logits = m.logits(b)
        some = logits.square()[torch.tensor([0, 2], device=logits.device)].sum()
        return F.binary_cross_entropy_with_logits(logits, soft(b)) + some / (4 * CLASSES)

    with pytest.raises(allstep.Error, match="may be a count or a constant"):
        Pair(group).step(loss, draw_batch(4 * group.size), [4] * group.size)


@pytest.mark.parametrize("form", ["sum", "times zero", "list", "dict"])
def test_ranks_may_lack_a_term(group, sizes, form):
    def loss(m, b):
        main, has_any = F.smooth_l1_loss(m.guess(b), b.y), b.has_box.any()
        if form == "dict":
            return {"main": main} | ({"box": boxes(m, b)} if has_any else {})
        if form == "list":
            return [boxes(m, b) if has_any else None, main]
        lacking = m.box(b).sum() * 0 if form == "times zero" else 0
        return (boxes(m, b) if has_any else lacking) + main

    pair = Pair(group)
    for with_boxes in ([-1], [0, 1], [], slice(None)):
        batch = draw_batch(sum(sizes))
        batch.has_box[:] = False
        batch.has_box[with_boxes] = True
        pair.step(loss, batch, sizes)
        pair.assert_same(loss, batch)


@pytest.mark.several_ranks
def test_terms_that_cannot_be_matched_are_refused(group, sizes):
    def loss(m, b):
        guess = m.guess(b)
        return sum(F.mse_loss(guess[:, i], b.y[:, i]) for i in range(1 + min(group.rank, 1)))

    with pytest.raises(allstep.Error, match="(?s)different numbers of terms.*by name"):
        Pair(group).step(loss, draw_batch(sum(sizes)), sizes)


def test_one_mean_may_come_through_other_layers_on_each_rank(group, sizes):
    def loss(m, b):
        both = [head(b[rows]) - b.y[rows] for head, rows in routes(m, b) if rows.any()]
        return torch.cat(both).square().mean()

    def routes(m, b):
        return (m.box, b.has_box), (m.guess, ~b.has_box)

    pair, batch = Pair(group), draw_batch(sum(sizes))
    batch.has_box[:] = torch.arange(len(batch)) < sizes[0]
    pair.step(loss, batch, sizes)
    pair.assert_same(loss, batch)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.norm])
def test_a_term_on_gathered_values_counts_once(group, sizes, reduce):
    def loss(m, b, gather=lambda rows: rows):
        return reduce(gather(errors(m, b))) + per_sample(m, b).mean()

    pair, batch = Pair(group), draw_batch(sum(sizes))
    pair.step(
        lambda m, b: loss(m, b, lambda rows: allstep.gather_with_grad(group, rows)[0]), batch, sizes
    )
    pair.assert_same(loss, batch)


@pytest.mark.several_ranks
def test_samples_that_have_a_parameter_s_shape_are_not_taken_for_a_penalty(group, sizes):
    with pytest.raises(allstep.Error, match="its value differs"):
        Pair(group).step(
            lambda m, b: (m.noise - b.y[0]).square().sum(), draw_batch(sum(sizes)), sizes
        )


def test_each_term_has_its_total_and_an_unknown_loss_says_what_to_write(group, sizes):
    def terms(m, b):
        return [m.guess(b)[b.mask].mean(), m.box(b).mean()]

    pair, batch = Pair(group), draw_batch(sum(sizes))
    pair.step(lambda m, b: sum(terms(m, b)), batch, sizes)
    pair.assert_gradients(terms, batch)
    assert pair.replica.last_step.weights == [batch.mask.sum(), 3 * len(batch)]
    if group.size > 1:
        with pytest.raises(allstep.Error, match="in a list or dict"):
            _ = pair.replica.last_step.loss
    pair.step(terms, batch, sizes)
    pair.assert_same(terms, batch)


def test_a_retained_graph_is_left_as_it_was(group, sizes):
    def loss(m, b):
        return MEANS["masked"](m, b) + MEANS["ignored"](m, b)

    pair, batch = Pair(group), draw_batch(sum(sizes))
    kept = loss(pair.model, pair.own(batch, sizes))
    pair.replica.backward(kept, retain_graph=True)
    pair.model.zero_grad()
    pair.replica.backward(kept)
    pair.assert_same(loss, batch)


def test_bad_losses_are_named_on_all_ranks(group, sizes):
    pair = Pair(group)
    share = pair.own(draw_batch(sum(sizes)), sizes)
    with pytest.raises(allstep.Error, match="one element, not shape"):
        pair.replica.backward(per_sample(pair.model, share))
    with pytest.raises(allstep.Error, match="needs no gradient on any rank"):
        pair.replica.backward(per_sample(pair.model, share).mean().detach())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_loss_scaling(group, device, sizes, dtype):
    def loss(m, b):
        with torch.autocast(b.x.device.type, dtype):
            logits, guess = m.logits(b), m.guess(b)
            mean = F.cross_entropy(logits, b.some_labels, label_smoothing=0.1)
            return mean + ((guess - b.y).square() * b.mask).sum() / b.mask.sum()

    scaling = allstep.LossScaling(initial=256) if dtype == torch.float16 else None
    pair, batch = Pair(group, lambda: Heads().float(), loss_scaling=scaling), draw_batch(sum(sizes))
    batch.x, batch.y = batch.x.float(), batch.y.float()
    pair.step(loss, batch, sizes)
    pair.assert_same(loss, batch, tolerance=2 * torch.finfo(dtype).eps)
