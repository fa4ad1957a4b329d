"""Models that were written with no thought of allstep."""

import copy

import allstep
import pytest
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign
from transformers import AutoModelForCausalLM, AutoTokenizer


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def mask_rcnn(**options):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2))
    backbone.out_channels = 16
    return MaskRCNN(
        backbone,
        min_size=48,
        max_size=80,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((0.5, 1.0),)),
        rpn_post_nms_top_n_train=20,
        rpn_post_nms_top_n_test=10,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=TwoMLPHead(16 * 3 * 3, 32),
        box_predictor=FastRCNNPredictor(32, 3),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        mask_head=MaskRCNNHeads(16, (16,), 1),
        mask_predictor=MaskRCNNPredictor(16, 8, 3),
        **options,
    )


def picture(index, device):
    """Each has its own size, and every third has no boxes."""
    seeded = torch.Generator().manual_seed(index)
    image = torch.rand(3, 40 + 3 * index, 64 - 2 * index, generator=seeded) / 4
    boxes = torch.tensor([[2.0, 4, 20, 22], [18, 10, 38, 36]])[: index % 3]
    masks = torch.zeros(len(boxes), *image.shape[1:], dtype=torch.uint8)
    for number, (left, top, right, bottom) in enumerate(boxes.int()):
        masks[number, top:bottom, left:right] = 1
        image[number, top:bottom, left:right] = 1
    target = {"boxes": boxes, "labels": torch.arange(len(boxes)) + 1, "masks": masks}
    return image.to(device), {name: tensor.to(device) for name, tensor in target.items()}


def test_mask_rcnn_trains_with_identical_replicas_and_its_predictions_gather_in_order(group):
    pictures = [picture(index, group.device) for index in range(6)]
    model = mask_rcnn()
    replica = allstep.Replica(group, model)
    optimizer = allstep.AdamW(replica, lr=3e-3)
    sampler = allstep.DistributedSampler(group, len(pictures), batch_size=5, seed=0)
    means = []
    for _ in range(8):
        metrics = allstep.Metrics(group)
        for share in sampler:
            optimizer.zero_grad()
            if share:
                images, targets = zip(*(pictures[index] for index in share), strict=True)
                losses = model(list(images), list(targets))
                replica.backward(losses)
                metrics.add("loss", sum(losses.values()), len(share))
            else:
                replica.skip()
            optimizer.step()
        means.append(metrics.compute()["loss"].value)
    assert means[-1] < 0.7 * means[0]
    everyones = group.all_gather(flat(model.parameters()).detach())
    assert (everyones == everyones[0]).all()

    model.eval()
    share = allstep.DistributedSampler(group, 5, batch_size=5).epoch(0)[0]
    with torch.no_grad():
        found = [model([pictures[index][0]])[0] for index in range(5)]
    gathered = allstep.gather(group, [found[index] for index in share], indices=share)
    assert sum(len(prediction["boxes"]) for prediction in gathered) > 0
    torch.testing.assert_close(gathered, found, rtol=0, atol=0, check_device=False)


def test_each_of_mask_rcnn_s_terms_gets_its_own_count(cpu_group, rows, uneven):
    """It samples every anchor and proposal here, and the first rank's picture has no boxes."""
    every = {f"{part}_batch_size_per_image": 10_000 for part in ("rpn", "box")}
    model = mask_rcnn(**every, size_divisible=4).double()
    twin = copy.deepcopy(model)
    pictures = [picture(index, "cpu") for index in range(3 - (rows == 1) * 2, 3 + rows)][:rows]
    images = [image[:, :40, :48].double() for image, _ in pictures]
    targets = [
        {**it, "boxes": it["boxes"].double(), "masks": it["masks"][:, :40, :48]}
        for _, it in pictures
    ]
    replica = allstep.Replica(cpu_group, model)
    replica.backward(sum(model(images[uneven], targets[uneven]).values()))
    loss = sum(twin(images, targets).values())
    loss.backward()
    found, expected = (flat(p.grad for p in it.parameters()) for it in (model, twin))
    # Its labels for the anchors are float32, and so is their loss.
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)
    assert replica.last_step.loss.item() == pytest.approx(loss.item(), rel=1e-6)
    assert len(replica.last_step.weights) == 5 and len(set(replica.last_step.weights)) == 3


def test_distilgpt2_with_padding_tied_weights_and_checkpointing(group, rows, uneven):
    name = "distilbert/distilgpt2"
    if group.rank != 0:
        group.barrier()  # One download will do.
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    if group.rank == 0:
        group.barrier()
    tokenizer.pad_token = tokenizer.eos_token
    words = [f"word{number}" for number in range(14)]
    texts = [" ".join(words[row : 2 * row + 3]) for row in range(rows)]

    def loss_on(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(group.device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return model(**batch, labels=labels).loss, (labels[:, 1:] != -100).sum()

    model.train().to(group.device)
    assert model.lm_head.weight is model.transformer.wte.weight
    loss_on(texts)[0].backward()
    expected = [parameter.grad for parameter in model.parameters()]
    norm = nn.utils.get_total_norm(expected)
    replica = allstep.Replica(group, model)
    for reentrant in (False, True):
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        replica.backward(*loss_on(texts[uneven]))
        errors = [(p.grad - e).norm() for p, e in zip(model.parameters(), expected, strict=True)]
        assert torch.stack(errors).norm() < 1e-5 * norm


def test_an_lstm_returns_its_state(group, rows, uneven):
    lstm = nn.LSTM(3, 8, num_layers=2).double()
    reference = copy.deepcopy(lstm).to(group.device)
    replica = allstep.Replica(group, lstm)
    ours, theirs = allstep.Adam(replica, lr=0.01), torch.optim.Adam(reference.parameters(), 0.01)
    state = whole_state = None
    data = torch.randn(4, 5, rows, 3, dtype=torch.float64, generator=torch.manual_seed(1))
    for x in data.to(group.device):
        output, state = lstm(x[:, uneven], state)
        replica.backward(output.square().mean(), output.size(1))
        output, whole_state = reference(x, whole_state)
        output.square().mean().backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        state, whole_state = (tuple(part.detach() for part in s) for s in (state, whole_state))
    torch.testing.assert_close(lstm.state_dict(), reference.state_dict(), rtol=0, atol=1e-9)
    torch.testing.assert_close(
        allstep.gather(group, state, dim=1), whole_state, rtol=0, atol=1e-9, check_device=False
    )


class Annealed(nn.Linear):
    def forward(self, x, step):
        margin = 1 / (1 + step)
        return super().forward(x) * margin, margin


def test_a_module_returns_a_float_beside_its_logits(group, rows, uneven):
    model = Annealed(4, 3).to(group.device, torch.float64)
    reference = copy.deepcopy(model)
    x = torch.randn(rows, 4, dtype=torch.float64).to(group.device)
    y = torch.randint(3, (rows,)).to(group.device)
    replica = allstep.Replica(group, model)
    logits, margin = model(x[uneven], 3)
    replica.backward(nn.functional.cross_entropy(logits, y[uneven]), len(logits))
    expected, _ = reference(x, 3)
    nn.functional.cross_entropy(expected, y).backward()
    torch.testing.assert_close(model.weight.grad, reference.weight.grad, rtol=0, atol=1e-12)
    all_logits, margins = allstep.gather(group, (logits, margin))
    torch.testing.assert_close(all_logits, expected.cpu(), rtol=0, atol=1e-12)
    assert margins == [0.25] * group.size
    assert list(model.state_dict()) == ["weight", "bias"]
