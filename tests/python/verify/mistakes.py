"""Scripts whose model depends on the split. Each docstring is a pattern of the right report."""

import itertools
import random

import adapted
import allstep
import torch
from parts import BATCH, Apply, batches, classify, images, mlp, pad, sentences, start, train
from torch import nn
from torch.nn import functional as F


def negatives_from_the_batch():
    """step 1 .* negatives .* gather_with_grad"""

    def loss(model, x, _):
        scores = model(x) @ model(x.flip(1)).T
        return F.cross_entropy(scores, torch.arange(len(x), device=x.device))

    train(start(), mlp(), loss)


def padding_in_a_mean_of_forward():
    """step 1 .* output of model.1 .* forward of model.1 .* padding"""
    group = start()
    model = nn.Sequential(nn.Embedding(30, 8), Apply(lambda x: x.mean(1)), nn.Linear(8, 5))
    loader = batches(group, sentences(), collate_fn=pad)
    train(group, model, lambda model, x: classify(model, x, x[:, 0] % 5), loader=loader)


def padding_in_the_loss():
    """step 1 .* the loss counts .* ignore_index"""
    group = start()
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))

    def loss(model, x):
        return F.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())

    train(group, model, loss, loader=batches(group, sentences(), collate_fn=pad))


def mean_over_the_batch_in_forward():
    """step 1 .* output of model.2 .Apply. .* mean over the batch"""
    train(start(), mlp(nn.Dropout(0.3), Apply(lambda x: x - x.mean(0).detach())))


def counter_of_samples_in_forward():
    """step 2 .* model.1.seen is 48 in one process, and 32 on the ranks .* replica.steps"""

    class WarmUp(nn.Module):
        seen = 0

        def forward(self, x):
            scale = 0.5 + self.seen / 1000
            self.seen += len(x)
            return x * scale

    train(start(), mlp(WarmUp()))


def counter_in_a_buffer():
    """step 1 .* buffer 1.seen is 24 in one process, and 16 on the ranks .* all_reduce"""

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.tensor(0))

        def forward(self, x):
            self.seen += len(x)
            return x

    train(start(), mlp(Counting()), verify_replicas=False)


def local_batch_norm():
    """step 1 .* output of model.1 .BatchNorm2d. .* micro_batch_size"""
    group = start()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 5))
    train(group, model, data=images(), batch_norm="local")


def learning_rate_times_the_ranks():
    """step 2 .* updates of 0.weight .* learning rate"""
    group = start()
    train(group, mlp(), lr=1e-3 * group.size)


def loss_divided_by_the_ranks():
    """step 1 .* gradients are 0.5 times .* Leave the factor out"""
    group = start()
    train(group, mlp(), lambda *given: classify(*given) / group.size)


def ranks_weighed_equally():
    """step 1 .* the loss counts 1 in one process, and 2 .* weight"""
    train(start(), mlp(), lambda *given: (classify(*given), 1), check_weights=False)


def root_of_a_mean():
    """allstep stops them: .* Sqrt is not linear"""
    train(start(), mlp(outputs=12), lambda model, x, _: F.mse_loss(model(x), x).sqrt())


def batch_size_of_each_rank():
    """step 1 .* 200% .* global batch size"""
    group = start()
    train(group, mlp(), loader=batches(group, batch_size=BATCH * group.size))


def mixup_within_a_share():
    """step 1 .* input of model .* mixes the samples"""

    def loss(model, x, y):
        other = torch.randperm(len(x))
        scores = model(0.7 * x + 0.3 * x[other])
        return 0.7 * F.cross_entropy(scores, y) + 0.3 * F.cross_entropy(scores, y[other])

    train(start(), mlp(), loss)


def class_weights_from_the_share():
    """step 1 .* the loss"""

    def loss(model, x, y):
        weights = 1 / (1 + F.one_hot(y, 5).sum(0))
        return F.cross_entropy(model(x), y, weight=weights)

    train(start(), mlp(), loss)


def baseline_of_the_share_under_autocast():
    """step 1 .* bfloat16 .* statistic"""
    group = start()

    def loss(model, x, y):
        with torch.autocast(group.device.type, torch.bfloat16):
            chosen = F.cross_entropy(model(x), y, reduction="none")
        return (chosen * (y - y.float().mean())).mean()

    train(group, mlp(), loss)


def hardest_samples_of_the_share():
    """step 1 .* the loss"""

    def loss(model, x, y):
        return F.cross_entropy(model(x), y, reduction="none").topk(len(x) // 2).values.mean()

    train(start(), mlp(), loss)


def gathered_without_gradient():
    """step 1 .* gather_with_grad"""
    group = start()

    def loss(model, x, _):
        own = model(x.flip(1))
        parts = allstep.gather_each(group, own.detach())
        keys = torch.cat(
            [own, *(it.to(x.device) for it in parts[: group.rank] + parts[group.rank + 1 :])]
        )
        return F.cross_entropy(model(x) @ keys.T, torch.arange(len(x), device=x.device))

    train(group, mlp(), loss)


def attention_across_the_batch():
    """step 1 .* model.1.self_attn"""
    group = start()
    layer = nn.TransformerEncoderLayer(4, 2, 8)  # It lacks batch_first.
    model = nn.Sequential(nn.Unflatten(1, (3, 4)), layer, nn.Flatten(), nn.Linear(12, 5))
    train(group, model)


def last_state_after_padding():
    """step 1 .* padding"""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(30, 8), nn.Linear(8, 5)
            self.lstm = nn.LSTM(8, 8, batch_first=True)

        def forward(self, x):
            return self.head(self.lstm(self.embed(x))[0][:, -1])

    group = start()
    loader = batches(group, sentences(), collate_fn=pad)
    train(group, Model(), lambda model, x: classify(model, x, x[:, 0] % 5), loader=loader)


def teacher_left_in_training_mode():
    """step 1 .* Sequential.1 .BatchNorm1d. .* eval"""
    group = start()
    teacher = mlp(nn.BatchNorm1d(32)).to(group.device).requires_grad_(False)
    train(group, mlp(), lambda model, x, _: F.mse_loss(model(x), teacher(x)))


def coin_of_each_rank():
    """begins in step"""
    group = start()
    random.seed(group.rank)
    train(group, mlp(Apply(lambda x: x if random.random() < 0.5 else x.tanh())))


def steps_counted_from_the_ranks():
    """end after 3 steps"""
    group = start()
    train(group, mlp(), loader=itertools.islice(batches(group), 6 // group.size))


def maximum_of_the_share_in_lightning():
    """step 1 .* model.1 .Apply. .* mixes the samples"""
    torch.manual_seed(0)
    adapted.with_lightning(mlp(Apply(lambda x: x / x.detach().abs().amax(0))))


def triplets_in_accelerate():
    """step 1 .* negatives"""

    def loss(model, x, _):
        return F.triplet_margin_loss(model(x), model(x * 0.9), model(x).roll(1, 0))

    torch.manual_seed(0)
    adapted.with_accelerate(mlp(), loss)


def labels_for_padding_in_transformers():
    """step 1 .* padding"""
    adapted.with_transformers(label_of_padding=0)
