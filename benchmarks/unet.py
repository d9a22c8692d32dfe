"""Train and score the baseline: segmentation_models.pytorch's U-Net, in a plain PyTorch loop.

    python benchmarks/unet.py hrf --own-scale --steps 150
    python benchmarks/unet.py davis --encoder convnext_tiny.fb_in22k --encoder-rate 1e-4 --steps 250
    python benchmarks/unet.py camvid --classes 11 --steps 400

The directory holds {train,val}/{im,gt}. The recipe is the usual one: AdamW, a one-cycle schedule,
Dice plus cross-entropy, and flips. The last step's weights are scored, as in `fineseg compare`.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fineseg import metrics
from fineseg.engine.launch import disable_malloc_trimming
from fineseg.io.binary_mask import read_binary_mask
from fineseg.io.image import read_image
from fineseg.io.listing import index_images_by_stem
from fineseg.io.mask import IGNORE_INDEX

MEAN, STD = torch.tensor([123.675, 116.28, 103.53]), torch.tensor([58.395, 57.12, 57.375])
STRIDE = 32
Sample = tuple[np.ndarray, np.ndarray]  # an image and its label map


@dataclass(frozen=True)
class Task:
    num_classes: int  # 1 for binary segmentation
    size: int
    stretched: bool  # resize whole images to squares, instead of cropping at native resolution

    def read_split(self, directory: Path) -> list[Sample]:
        mask_paths = index_images_by_stem(directory / "gt")
        image_paths = index_images_by_stem(directory / "im")
        return [
            (read_image(path), self._read_labels(mask_paths[stem]))
            for stem, path in image_paths.items()
        ]

    def _read_labels(self, path: Path) -> np.ndarray:
        if self.num_classes == 1:
            return metrics.Truth(read_binary_mask(path)).mask.astype(np.uint8)
        labels = np.array(Image.open(path))
        return np.where(labels < self.num_classes, labels, np.uint8(IGNORE_INDEX))

    def resize_to_square(
        self, image: np.ndarray, interpolation: int = cv2.INTER_LINEAR
    ) -> np.ndarray:
        return cv2.resize(image, (self.size, self.size), interpolation=interpolation)

    def iterate_crops(self, samples: list[Sample], rng: np.random.Generator) -> Iterator[Sample]:
        while True:
            for image, labels in (samples[index] for index in rng.permutation(len(samples))):
                if self.stretched:
                    image, labels = (
                        self.resize_to_square(image),
                        self.resize_to_square(labels, cv2.INTER_NEAREST_EXACT),
                    )
                top, left = rng.integers(np.subtract(labels.shape, self.size), endpoint=True)
                crop = np.s_[top : top + self.size, left : left + self.size]
                direction = rng.choice([1, -1])
                yield image[crop][:, ::direction], labels[crop][:, ::direction]

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.num_classes == 1:
            cross_entropy = F.binary_cross_entropy_with_logits(logits[:, 0], labels.float())
            return cross_entropy + smp.losses.DiceLoss("binary")(logits, labels)
        dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE_INDEX)(
            logits.contiguous(), labels
        )
        return F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX) + dice


def normalize_images(images: np.ndarray) -> Tensor:
    return ((torch.tensor(images) - MEAN) / STD).permute(0, 3, 1, 2)


def train_unet(task: Task, samples: list[Sample], args: argparse.Namespace, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = smp.Unet(f"tu-{args.encoder}", encoder_weights=True, classes=task.num_classes)
    model.to(memory_format=torch.channels_last)
    decoder = [*model.decoder.parameters(), *model.segmentation_head.parameters()]
    optimizer = torch.optim.AdamW([{"params": model.encoder.parameters()}, {"params": decoder}])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [args.encoder_rate, args.rate], args.steps, pct_start=0.1
    )
    crops = task.iterate_crops(samples, np.random.default_rng(seed))
    for _ in range(args.steps):
        images, labels = map(np.stack, zip(*islice(crops, args.batch), strict=True))
        task.compute_loss(model(normalize_images(images)), torch.tensor(labels).long()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.eval()


@torch.no_grad()
def predict_image(task: Task, model: nn.Module, image: np.ndarray) -> np.ndarray:
    """Return a uint8 probability map for a binary task, otherwise class indices."""
    height, width = image.shape[:2]
    if task.stretched:
        logits = model(normalize_images(task.resize_to_square(image)[None]))
        logits = F.interpolate(logits, (height, width), mode="bilinear")[0]
    else:
        padded = np.pad(image, ((0, -height % STRIDE), (0, -width % STRIDE), (0, 0)), "reflect")
        logits = model(normalize_images(padded[None]))[0, :, :height, :width]
    return (
        ((logits[0].sigmoid() * 255).round() if task.num_classes == 1 else logits.argmax(0))
        .byte()
        .numpy()
    )


def compute_scores(
    task: Task, predictions: list[np.ndarray], targets: list[np.ndarray]
) -> dict[str, float]:
    if task.num_classes > 1:
        predicted, expected = (
            np.concatenate(arrays, axis=None)[None] for arrays in (predictions, targets)
        )
        return metrics.count_confusion(predicted, expected, task.num_classes).mean()
    accumulator = metrics.Accumulator()
    for prediction, target in zip(predictions, targets, strict=True):
        accumulator.add(metrics.score_pair(prediction, target == 1))
    return {name: accumulator.mean()[name] for name in (*metrics.METRICS, "IoU")}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--classes", type=int, default=1, help="the class count; higher indices are ignored"
    )
    parser.add_argument(
        "--own-scale", action="store_true", help="train a binary model on native-resolution crops"
    )
    parser.add_argument("--encoder", default="resnet18.tv_in1k", help="a timm model")
    parser.add_argument("--encoder-rate", type=float, default=3e-4)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()

    disable_malloc_trimming()
    task = Task(args.classes, args.size, stretched=args.classes == 1 and not args.own_scale)
    samples = task.read_split(args.data / "train")
    images, targets = zip(*task.read_split(args.data / "val"), strict=True)
    for seed in args.seeds:
        model = train_unet(task, samples, args, seed)
        scores = compute_scores(
            task, [predict_image(task, model, image) for image in images], list(targets)
        )
        print(f"seed {seed}:", *(f"{name} {value:.4f}" for name, value in scores.items()))


if __name__ == "__main__":
    main()
