"""An LSTM that captions scenes, with captions of different lengths.

Each rank pads to its own longest caption, so DataParallel cannot join the outputs. Here the loss
needs no joining, and each rank counts by its number of words. gather() pads the outputs if asked.

    allstep run -n 2 examples/python/captions.py
"""

import allstep
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

OBJECTS, WIDTH = 6, 32
EDGE = OBJECTS  # The word before and after a caption.
PADDING = -100  # The target that cross_entropy ignores.

Batch = tuple[Tensor, Tensor, Tensor]


class Captioner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scene = nn.Linear(OBJECTS, WIDTH)
        self.embedding = nn.Embedding(OBJECTS + 1, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, OBJECTS + 1)

    def forward(self, scenes: Tensor, words: Tensor, lengths: Tensor) -> Tensor:
        """Scores for each next word, as [batch, the longest caption here, vocabulary]."""
        inputs = self.embedding(words.clamp(min=0)) + self.scene(scenes)[:, None]
        packed = pack_padded_sequence(inputs, lengths.cpu() - 1, True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def make_sample() -> tuple[Tensor, Tensor]:
    """A scene has up to two objects of each kind, and its caption names them one by one."""
    counts, edge = torch.randint(3, (OBJECTS,)), torch.tensor([EDGE])
    return counts - 1.0, torch.cat([edge, torch.repeat_interleave(counts), edge])


def collate(samples: list[tuple[Tensor, Tensor]]) -> Batch:
    scenes, captions = zip(*samples, strict=True)
    return torch.stack(scenes), *allstep.pad_collate(captions, PADDING)


def compute_loss(batch: Batch) -> Tensor:
    _, words, _ = batch
    return F.cross_entropy(model(*batch).transpose(1, 2), words[:, 1:])


def measure(batch: Batch) -> dict[str, Tensor]:
    targets = batch[1][:, 1:]
    return {"accuracy": (model(*batch).argmax(2) == targets)[targets != PADDING]}


group = allstep.Group.from_environment()
torch.manual_seed(0)

train_set, test_set = ([make_sample() for _ in range(size)] for size in (320, 50))
train_loader = allstep.DataLoader(group, train_set, batch_size=32, shuffle=True, collate_fn=collate)
test_loader = allstep.DataLoader(group, test_set, batch_size=50, collate_fn=collate)

model = Captioner()
replica = allstep.Replica(group, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for epoch in range(5):
    for batch in train_loader:
        optimizer.zero_grad()
        loss = replica.forward_backward(compute_loss, batch)
        optimizer.step()
    accuracy = replica.evaluate(measure, test_loader)["accuracy"]
    if group.rank == 0:
        print(f"epoch {epoch}: loss {loss:.4f}, {accuracy:.1%} of the test words are right")

with torch.no_grad():
    scores = model(*(part.to(group.device) for part in next(iter(test_loader))))
scores = allstep.gather(group, scores, ragged="pad")
if group.rank == 0:
    print(f"all ranks' scores, padded to the longest caption: {list(scores.shape)}")
