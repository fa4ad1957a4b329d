"""A decoder whose forward returns a list of tensors, its state, and a dict of strings and numbers.

DataParallel has to join the outputs of its copies, and fails on most of these. Here each rank
computes the loss from its own outputs, so they can be anything. gather() joins them when asked.

    allstep run -n 2 examples/python/many_outputs.py
"""

from typing import Any

import allstep
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LETTERS, LENGTH, WIDTH = "abcdef", 4, 32


class Reverser(nn.Module):
    """Spells a word backwards."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(LETTERS), WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.decoder = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, len(LETTERS))

    def forward(
        self, words: Tensor, teacher: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor, dict[str, Any]]:
        state = self.encoder(self.embedding(words))[1][0]
        previous, scores = torch.zeros_like(state), []
        for position in range(LENGTH):
            state = self.decoder(previous, state)
            scores.append(self.head(state))
            letter = scores[-1].argmax(1) if teacher is None else teacher[:, position]
            previous = self.embedding(letter)
        texts = spell(torch.stack(scores, 1).argmax(2))
        return scores, state, {"texts": texts, "forced": teacher is not None}


def spell(words: Tensor) -> list[str]:
    return ["".join(LETTERS[letter] for letter in word) for word in words.tolist()]


def compute_loss(words: Tensor) -> Tensor:
    # Teacher forcing is a choice about the whole batch, so all ranks draw the same number.
    forced = torch.rand((), generator=replica.shared_generator) < 0.5
    scores, _, _ = model(words, words.flip(1) if forced else None)
    return F.cross_entropy(torch.stack(scores, 2), words.flip(1))


group = allstep.Group.from_environment()
torch.manual_seed(0)

train_words, test_words = torch.randint(len(LETTERS), (646, LENGTH)).split(640)
loader = allstep.DataLoader(group, train_words, batch_size=64, shuffle=True)

model = Reverser()
replica = allstep.Replica(group, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for epoch in range(6):
    for batch in loader:
        optimizer.zero_grad()
        loss = replica.forward_backward(compute_loss, batch)
        optimizer.step()
    if group.rank == 0:
        print(f"epoch {epoch}: loss {loss:.4f}")

share = test_words.tensor_split(group.size)[group.rank]
with torch.no_grad():
    scores, state, details = model(share.to(group.device))
# gather() takes a list to have an item for each sample, so the scores of each position are a tuple.
scores, state, details = allstep.gather(group, (tuple(scores), state, details))
if group.rank == 0:
    print(f"{len(scores)} scores of {list(scores[0].shape)}, and a state of {list(state.shape)}")
    for word, text in zip(spell(test_words), details["texts"], strict=True):
        print(word, "->", text)
