"""An LSTM that forecasts 16 long signals, and carries its state from one batch to the next.

The state is [layers, batch, width], and DataParallel splits it along the layers. Here each signal
stays on one rank, and so does its part of the state. Nothing has to be split or joined.

    allstep run -n 2 examples/python/lstm_state.py
"""

import allstep
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIGNALS, CHUNK, WIDTH = 16, 8, 32

State = tuple[Tensor, Tensor]


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, WIDTH, num_layers=2, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, values: Tensor, state: State | None) -> tuple[Tensor, State]:
        outputs, state = self.lstm(values, state)
        return self.head(outputs), state


def compute_loss(chunks: Tensor) -> Tensor:
    global state
    forecasts, (hidden, cell) = model(chunks[:, :-1], state)
    state = hidden.detach(), cell.detach()
    return F.mse_loss(forecasts, chunks[:, 1:])


group = allstep.Group.from_environment()
torch.manual_seed(0)

# Sample i is chunk i // 16 of signal i % 16, so a batch has the next chunk of every signal.
signals = (torch.arange(20 * CHUNK + 1)[:, None] * (0.3 + torch.rand(SIGNALS))).sin()
chunks = signals.unfold(0, CHUNK + 1, CHUNK).reshape(-1, CHUNK + 1, 1)
# Without shuffling, rank r of N gets positions r, r + N, ... of every batch.
loader = allstep.DataLoader(group, chunks, batch_size=SIGNALS, shuffle=False)

model = Forecaster()
replica = allstep.Replica(group, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(4):
    state = None  # The signals start again. The LSTM makes a state of the size of this share.
    for batch in loader:
        optimizer.zero_grad()
        loss = replica.forward_backward(compute_loss, batch)
        optimizer.step()
    if group.rank == 0:
        print(f"epoch {epoch}: loss {loss:.4f}")

own_signals = range(group.rank, SIGNALS, group.size)
hidden, cell = allstep.gather(group, state, dim=1, indices=own_signals)
if group.rank == 0:
    print(f"the whole state is {list(hidden.shape)}, and signal 1 has {hidden[-1, 1, 0]:.4f} in it")
