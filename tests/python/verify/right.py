"""Scripts that give the same model on any number of ranks, apart from their random numbers."""

import random

import adapted
import allstep
import numpy as np
import torch
from parts import (
    BATCH,
    Apply,
    batches,
    classify,
    images,
    mlp,
    pad,
    sentences,
    start,
    train,
    vectors,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset


def unseeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        data = vectors()
    train(allstep.Group.from_environment(), mlp(), data=data)


def dropout_and_clipping():
    model = mlp(nn.Dropout(0.5), nn.AlphaDropout(0.2), nn.Dropout(0.1, inplace=True))
    train(start(), model, after=lambda replica, _: replica.clip_grad_norm(0.1))


def autocast():
    group = start()

    def loss(*given):
        with torch.autocast(group.device.type, torch.bfloat16):
            return classify(*given)

    train(group, mlp(nn.LayerNorm(32), nn.Dropout(0.1)), loss)


def accumulation_with_noise():
    group = start()
    model = mlp(nn.Dropout(0.2), Apply(lambda x: x + torch.randn_like(x)))
    replica = allstep.Replica(group, model)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches(group):
        optimizer.zero_grad()
        replica.begin_step(len(x.split(5)))
        for part in zip(x.split(5), y.split(5), strict=True):
            replica.backward(classify(model, *part))
        optimizer.step()


def gan():
    group = start()
    maker = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 12))
    critic = mlp(nn.Dropout(0.3), outputs=1)
    replicas = {model: allstep.Replica(group, model) for model in (maker, critic)}
    optimizers = {model: torch.optim.Adam(model.parameters(), 1e-3) for model in replicas}

    def step(model, loss):
        optimizers[model].zero_grad()
        replicas[model].backward(loss)
        optimizers[model].step()

    for real, _ in batches(group):
        fake = maker(torch.randn(len(real), 4, device=group.device))
        step(critic, F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
        step(maker, F.softplus(-critic(fake)).mean())


def padded_transformer():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(30, 16), nn.Linear(16, 30)
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)

        def forward(self, x):
            return self.head(self.layer(self.embed(x), src_key_padding_mask=x == 0))

    def loss(model, x):
        return F.cross_entropy(model(x).flatten(0, 1), x.flatten(), ignore_index=0)

    group = start()
    train(group, Model(), loss, loader=batches(group, sentences(), collate_fn=pad))


def deep_batch_norm():
    group = start()
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(10)]
    layers = [nn.Conv2d(3, 8, 1), *sum(blocks, ()), nn.MaxPool2d(8), nn.Flatten(), nn.Linear(8, 5)]
    train(group, nn.Sequential(*layers), data=images())


def recurrent_state_of_fixed_size():
    group = start()
    lstm = nn.LSTM(4, 5, num_layers=2, dropout=0.4)
    state = [torch.zeros(2, BATCH // group.size, 5, device=group.device)] * 2

    def loss(model, x, y):
        output, after = model(x.view(-1, 3, 4).transpose(0, 1), tuple(state))
        state[:] = [part.detach() for part in after]
        return F.cross_entropy(output[-1], y)

    train(group, lstm, loss)


def gathered_negatives():
    group = start()

    def loss(model, x, _):
        keys, offset = allstep.gather_with_grad(group, model(x.flip(1)))
        return F.cross_entropy(model(x) @ keys.T, torch.arange(len(x), device=x.device) + offset)

    train(group, mlp(), loss)


def variational_autoencoder():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = mlp(outputs=8), nn.Linear(4, 12)

        def forward(self, x):
            mean, log_scale = self.encode(x).chunk(2, 1)
            code = torch.distributions.Normal(mean, log_scale.exp()).rsample()
            return self.decode(code), (mean**2 + (2 * log_scale).exp() - 2 * log_scale).sum(1)

    def loss(model, x, _):
        output, divergence = model(x)
        return F.mse_loss(output, x) + 0.01 * divergence.mean()

    train(start(), Model(), loss)


def diffusion():
    def loss(model, x, _):
        time = torch.randint(1000, (len(x),), device=x.device).view(-1, 1, 1, 1) / 1000
        noise = torch.randn_like(x)
        return F.mse_loss(model((1 - time).sqrt() * x + time.sqrt() * noise), noise)

    group = start()
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 3, 1)
    train(group, nn.Sequential(*layers), loss, images())


def masks_from_the_collation_in_a_worker():
    def collate(batch):
        (tokens,) = pad(batch)
        is_masked = torch.bernoulli(torch.full(tokens.shape, 0.15)).bool() & (tokens != 0)
        return tokens.masked_fill(is_masked, 0), tokens.masked_fill(~is_masked, -100)

    group = start()
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30), Apply(lambda x: x.mT))
    train(group, model, loader=batches(group, sentences(), collate_fn=collate, num_workers=1))


def fixed_micro_batches():
    group = start()
    model = mlp(nn.BatchNorm1d(32), nn.Dropout(0.3), Apply(lambda x: x + torch.randn_like(x)))
    replica = allstep.Replica(group, model)
    optimizer = allstep.SGD(replica, lr=0.1, momentum=0.9)
    for batch in allstep.DataLoader(group, vectors(), BATCH, micro_batch_size=8):
        optimizer.zero_grad()
        replica.forward_backward(lambda part: classify(model, *part), batch)
        optimizer.step()


def float16_with_loss_scaling():
    group = start()

    def loss(*given):
        with torch.autocast(group.device.type, torch.float16):
            return classify(*given)

    train(group, mlp(), loss, loss_scaling=allstep.LossScaling(initial=2.0**20))


def compiled_and_checkpointed():
    group = start()
    model = mlp(nn.Dropout(0.2), Apply(lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.8)))
    compiled = torch.compile(model)

    def loss(_, x, y):
        return F.cross_entropy(checkpoint(compiled, x, use_reentrant=False), y)

    train(group, model, loss)


def line_search_in_float64():
    group = start()
    model = mlp().double()
    replica = allstep.Replica(group, model)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for x, y in batches(group):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            replica.backward(loss := classify(model, x.double(), y))
            return loss

        optimizer.step(closure)


def augmented_data_and_a_rare_update():
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 240

        def __getitem__(self, index):
            return torch.randn(12) + random.random() + np.random.rand(), index % 5

    group = start()
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)))
    replica = allstep.Replica(group, model)
    optimizer = torch.optim.RMSprop(model.parameters())
    for batch in batches(group, Augmented()):
        replica.backward(classify(model, *batch) * 0.125)
        if replica.steps % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()


def empty_shares_and_noise_in_evaluation():
    group = start()
    model = mlp(Apply(lambda x: x + torch.randn_like(x)))
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica)
    data = torch.utils.data.Subset(vectors(), range(BATCH + 1))
    loader = allstep.DataLoader(group, data, BATCH, micro_batch_size="auto")
    for _ in range(9):
        for batch in loader:
            optimizer.zero_grad()
            replica.forward_backward(lambda part: classify(model, *part), batch)
            optimizer.step()
        replica.evaluate(lambda part: {"score": model(part[0])[:, 0]}, loader)


def lightning():
    torch.manual_seed(0)
    adapted.with_lightning(mlp(nn.BatchNorm1d(32), nn.Dropout(0.2)))


def accelerate():
    torch.manual_seed(0)
    adapted.with_accelerate(mlp(nn.Dropout(0.2), Apply(lambda x: x + torch.randn_like(x))))


def transformers():
    adapted.with_transformers(label_of_padding=-100)


def sparse_embedding():
    group = start()
    model = nn.Sequential(nn.Embedding(30, 8, sparse=True), nn.Linear(8, 30))
    replica = allstep.Replica(group, model)
    optimizers = torch.optim.SparseAdam(model[0].parameters()), allstep.AdamW(model[1].parameters())
    for (x,) in batches(group, TensorDataset(torch.randint(30, (240, 5)))):
        model.zero_grad()
        replica.backward(F.cross_entropy(model(x).flatten(0, 1), x.flatten()))
        for optimizer in optimizers:
            optimizer.step()
