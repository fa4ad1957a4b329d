"""A model that returns its loss, and a loss that has parameters of its own.

DataParallel turns the scalar into a vector, whose mean is wrong when the shares differ in size.
Here it stays a scalar, and the replica reads from it how many samples it is the mean of.

    allstep run -n 2 examples/python/learnable_loss.py
"""

import allstep
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


class UncertaintyLoss(nn.Module):
    """Balances several regression tasks by the noise that it learns to expect in each."""

    def __init__(self, tasks: int) -> None:
        super().__init__()
        self.log_variances = nn.Parameter(torch.zeros(tasks))

    def forward(self, predictions: Tensor, targets: Tensor) -> Tensor:
        errors = (predictions - targets).square().mean(0)
        return (errors / self.log_variances.exp() + self.log_variances).sum()


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
        self.criterion = UncertaintyLoss(2)  # The replica trains only what is in its module.

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.criterion(self.layers(x), y)


group = allstep.Group.from_environment()
torch.manual_seed(0)

x = torch.randn(501, 4)  # The last batch has one sample, so all ranks but one get none of it.
y = (x @ torch.randn(4, 2)).tanh() + torch.randn(501, 2) * torch.tensor([0.2, 0.6])
loader = allstep.DataLoader(group, TensorDataset(x, y), batch_size=50, shuffle=True)

model = Model()
replica = allstep.Replica(group, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

for epoch in range(15):
    for batch in loader:
        optimizer.zero_grad()
        replica.forward_backward(lambda batch: model(*batch), batch)
        optimizer.step()
    figures = replica.evaluate(lambda batch: {"loss": (model(*batch), len(batch[0]))}, loader)
    if group.rank == 0:
        print(f"epoch {epoch}: loss {figures['loss']:.4f}")

if group.rank == 0:
    first, second = (model.criterion.log_variances / 2).exp().tolist()
    print(f"the noise is 0.2 and 0.6, and the loss has learnt {first:.2f} and {second:.2f}")
