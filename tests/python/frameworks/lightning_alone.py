"""A script that Lightning itself starts on two processes. It checks its own result.

It imports the package by its old name.
"""

import copy

import pytorch_lightning as lightning
import torch
from allstep.lightning import AllstepStrategy
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1).double()

    def forward(self, x):
        return self.layer(x)

    def training_step(self, x):
        return self(x).square().mean()

    def test_step(self, x):
        self.log("loss", self(x).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
points, model = torch.randn(9, 3), Regression()
twin = copy.deepcopy(model)
for batch in points.split(4):
    twin.zero_grad()
    twin.training_step(batch).backward()
    twin.configure_optimizers().step()

trainer = lightning.Trainer(strategy=AllstepStrategy(), accelerator="cpu", devices=2, max_epochs=1)
trainer.fit(model, DataLoader(points, 2))
torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-12)
(tested,) = trainer.test(model, DataLoader(points, 2), ckpt_path="best")
assert abs(tested["loss"] - twin.training_step(points)) < 1e-12
predicted = torch.cat(trainer.predict(model, DataLoader(points, 2)))
torch.testing.assert_close(predicted, twin(points))
trainer.strategy.barrier()
print(f"checked on {trainer.world_size} ranks")
