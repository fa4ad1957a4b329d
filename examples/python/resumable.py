"""Trains a small image classifier. docs/tutorial.md follows this script step by step."""

import allstep
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

EPOCHS = 4

group = allstep.Group.from_environment()
device = group.device
torch.manual_seed(0)

# Ten patterns under heavy noise stand in for a data set.
labels = torch.randint(10, (1500,))
images = torch.randn(10, 1, 8, 8)[labels] + 2 * torch.randn(1500, 1, 8, 8)
train_set, test_set = random_split(TensorDataset(images, labels), [1200, 300])
train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
test_loader = DataLoader(test_set, batch_size=128)
train_loader, test_loader = allstep.split_loaders(group, train_loader, test_loader)

model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(8 * 8 * 8, 10),
).to(device)
replica = allstep.Replica(group, model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

checkpoints = allstep.Checkpoints(group, "checkpoints")
checkpoints.track("model", replica)
checkpoints.track("optimizer", optimizer)
checkpoints.track("scheduler", scheduler)
checkpoints.track("loader", train_loader)

step = checkpoints.resume() or 0
for epoch in range(train_loader.first_epoch, EPOCHS):
    model.train()
    for x, y in train_loader:
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        replica.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        step += 1
        if step % 10 == 0:
            group.on_rank_zero(print, f"step {step}: loss {replica.last_step.loss.item():.4f}")
            checkpoints.save(step)
    scheduler.step()

    model.eval()
    test_loss, correct = 0.0, 0
    with torch.no_grad():
        for x, y in test_loader:
            x, y = x.to(device), y.to(device)
            logits = model(x)
            test_loss += F.cross_entropy(logits, y, reduction="sum").item()
            correct += (logits.argmax(1) == y).sum().item()
    test_loss, correct = map(sum, allstep.gather(group, (test_loss, correct)))
    test_loss, accuracy = test_loss / len(test_set), correct / len(test_set)
    group.on_rank_zero(print, f"epoch {epoch}: test loss {test_loss:.4f}, accuracy {accuracy:.1%}")

checkpoints.save(step)
checkpoints.wait()
group.on_rank_zero(torch.save, model.state_dict(), "model.pt")
