"""torchvision's Mask R-CNN, which takes a list of images of different sizes and has five losses.

DataParallel cuts each image of the list along its channels. Here the loader splits the samples, so
an image stays whole, and each loss counts by the boxes or pixels that it is the mean over.

    allstep run -n 2 examples/python/mask_rcnn.py
"""

import allstep
import torch
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes

WIDTH = 8

Sample = tuple[Tensor, dict[str, Tensor]]


def make_sample() -> Sample:
    """A bright disc on noise."""
    height, width, y, x = (int(torch.randint(low, low + 10, ())) for low in (28, 36, 9, 13))
    mask = (torch.arange(height)[:, None] - y) ** 2 + (torch.arange(width) - x) ** 2 < 8**2
    image, masks = 0.3 * torch.rand(3, height, width) + 0.7 * mask, mask[None].byte()
    return image, {"boxes": masks_to_boxes(masks), "labels": torch.tensor([1]), "masks": masks}


def make_model() -> nn.Module:
    """A tiny one. For photographs, return torchvision's maskrcnn_resnet50_fpn() instead."""
    backbone = nn.Sequential(nn.Conv2d(3, WIDTH, 7, stride=4, padding=3), nn.ReLU())
    backbone.out_channels = WIDTH
    return MaskRCNN(
        backbone,
        min_size=32,
        max_size=56,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        rpn_post_nms_top_n_train=16,
        rpn_batch_size_per_image=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, sampling_ratio=1),
        box_head=TwoMLPHead(WIDTH * 4 * 4, 32),
        box_predictor=FastRCNNPredictor(32, 2),
        box_batch_size_per_image=8,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 5, sampling_ratio=1),
        mask_head=MaskRCNNHeads(WIDTH, [WIDTH], dilation=1),
        mask_predictor=MaskRCNNPredictor(WIDTH, WIDTH, 2),
    )


def collate(samples: list[Sample]) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    return [image for image, _ in samples], [target for _, target in samples]


group = allstep.Group.from_environment()
torch.manual_seed(0)

# The model pads the images of a call to one size, and draws its boxes at random. Micro-batches of a
# fixed size have the same images and the same random numbers on any number of ranks.
dataset = [make_sample() for _ in range(24)]
loader = allstep.DataLoader(
    group, dataset, batch_size=8, micro_batch_size=2, shuffle=True, collate_fn=collate
)

model = make_model()
replica = allstep.Replica(group, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(6):
    for batch in loader:
        optimizer.zero_grad()
        # The model returns a dict of losses, and this returns their sum over the global batch.
        loss = replica.forward_backward(lambda batch: model(*batch), batch)
        optimizer.step()
    if group.rank == 0:
        print(f"epoch {epoch}: loss {loss:.4f}")
