"""Mask R-CNN as a task: a batch is a list of images of different sizes, and it has five losses."""

from pathlib import Path
from typing import Any

import allstep
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.io import decode_image
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes

CLASSES = ["background", "disc", "square"]
WIDTH = 32

Target = dict[str, Tensor]
Sample = tuple[Tensor, Target]
Batch = tuple[list[Tensor], list[Target]]


class Shapes(Dataset[Sample]):
    """One or two shapes on noise."""

    def __init__(self, size: int, seed: int, flip: bool) -> None:
        self.size, self.seed, self.flip = size, seed, flip

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Sample:
        generator = torch.Generator().manual_seed(self.seed + 2 * index)

        def draw(low: int, high: int) -> int:
            return int(torch.randint(low, high + 1, (), generator=generator))

        height, width = draw(40, 64), draw(56, 80)
        image = 0.3 * torch.rand(3, height, width, generator=generator)
        rows, columns = torch.arange(height)[:, None], torch.arange(width)
        masks, labels = [], []
        for half in range(draw(1, 2)):
            radius, label = draw(7, 12), draw(1, 2)
            down = rows - draw(radius, height - radius)
            across = columns - half * width // 2 - draw(radius, width // 2 - radius)
            distance = (down**2 + across**2).sqrt() if label == 1 else down.abs().max(across.abs())
            masks.append(distance < radius)
            labels.append(label)
            image[:, masks[-1]] = 0.5 + 0.5 * torch.rand(3, 1, generator=generator)
        stacked = torch.stack(masks).byte()
        # The trainer seeds the global generators for each sample and epoch.
        if self.flip and torch.rand(()) < 0.5:
            image, stacked = image.flip(-1), stacked.flip(-1)
        boxes = masks_to_boxes(stacked)
        return image, {"boxes": boxes, "labels": torch.tensor(labels), "masks": stacked}


class Pictures(Dataset[Sample]):
    """The files of a folder, which have no targets."""

    def __init__(self, folder: Path) -> None:
        kinds = (".jpg", ".jpeg", ".png")
        self.files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in kinds)
        if not self.files:
            raise allstep.InputError(f"--input must be a folder of pictures, and {folder} is not")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        return decode_image(str(self.files[index]), "RGB", apply_exif_orientation=True) / 255, {}


def mask_iou(found: Target, target: Target) -> Tensor:
    """For each true shape, its best overlap with a confident detection."""
    masks = found["masks"][found["scores"] > 0.5] > 0.5
    truth = target["masks"].bool()
    overlaps = (masks & truth).sum((2, 3)) / (masks | truth).sum((2, 3))
    return overlaps.amax(0) if len(masks) else overlaps.sum(0)


class Segmentation(allstep.Task):
    def __init__(self, context: allstep.TaskContext) -> None:
        super().__init__(context)
        self.train = Shapes(context.settings.get("train_images", 400), seed=0, flip=True)
        self.test = Shapes(context.settings.get("test_images", 24), seed=1, flip=False)
        self.pictures = Pictures(context.input) if context.input else None

    def build_model(self) -> nn.Module:
        """For photographs, return torchvision's maskrcnn_resnet50_fpn() instead."""
        backbone: Any = nn.Sequential()
        for channels, stride in ((3, 2), (WIDTH, 2), (WIDTH, 1)):
            convolution = nn.Conv2d(channels, WIDTH, 3, stride, padding=1)
            backbone.extend([convolution, nn.GroupNorm(4, WIDTH), nn.ReLU()])
        backbone.out_channels = WIDTH
        model: nn.Module = MaskRCNN(
            backbone,
            min_size=48,
            max_size=96,
            rpn_anchor_generator=AnchorGenerator(((16, 24),), ((1.0,),)),
            rpn_post_nms_top_n_train=24,
            rpn_post_nms_top_n_test=12,
            rpn_batch_size_per_image=32,
            box_roi_pool=MultiScaleRoIAlign(["0"], 5, sampling_ratio=1),
            box_head=TwoMLPHead(WIDTH * 25, 64),
            box_predictor=FastRCNNPredictor(64, len(CLASSES)),
            box_batch_size_per_image=16,
            box_detections_per_img=4,
            mask_roi_pool=MultiScaleRoIAlign(["0"], 7, sampling_ratio=1),
            mask_head=MaskRCNNHeads(WIDTH, [WIDTH], dilation=1),
            mask_predictor=MaskRCNNPredictor(WIDTH, WIDTH, len(CLASSES)),
        )
        return model

    def dataset(self, split: str) -> Dataset[Sample] | None:
        return {"train": self.train, "test": self.pictures or self.test}.get(split)

    def collate(self, samples: list[Sample]) -> Batch:
        return [image for image, _ in samples], [target for _, target in samples]

    def compute(self, batch: Batch) -> allstep.Outcome:
        """The model draws the boxes that it averages over, so each loss's graph has its count."""
        images, targets = batch
        if self.model.training:
            return allstep.Outcome(self.model(images, targets))
        if self.pictures:
            raise allstep.InputError("pictures of your own have no masks to evaluate against")
        overlaps = torch.cat([*map(mask_iou, self.model(images), targets)])
        # It gives losses only in training mode, to which GroupNorm is indifferent.
        losses = self.model.train()(images, targets)
        self.model.eval()
        return allstep.Outcome(losses, {"mask_iou": (overlaps.mean(), len(overlaps))})

    def predict(self, batch: Batch) -> dict[str, Any]:
        found = self.model(batch[0])
        return {
            "size": [image.shape[1:] for image in batch[0]],
            "classes": [[CLASSES[label] for label in one["labels"].tolist()] for one in found],
            "scores": [one["scores"] for one in found],
            "boxes": [one["boxes"] for one in found],
            "areas": [(one["masks"] > 0.5).sum((1, 2, 3)) for one in found],
        }

    def name(self, split: str, index: int) -> str | None:
        return self.pictures.files[index].name if self.pictures and split == "test" else None
