"""Compare the predictions of `predict` with the baseline network's, with trained weights.

    python benchmarks/agreement.py WEIGHTS DIR [FILE.onnx ...]

DIR holds im/ and gt/. The default backend, ONNX Runtime and each exported file are compared with
eager PyTorch ("plain"). The baseline runs on whole images, so this also shows the effect of tiling.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import fineseg
from fineseg.benchmark.context import (
    BaselineNetwork,
    compute_changed_pixel_fraction,
    postprocess_baseline_logits,
    to_published_model,
)
from fineseg.checkpoint.io import load_model
from fineseg.inference.backends.cpu import prepare_input
from fineseg.inference.onnx.quantization import MaskAgreement
from fineseg.inference.postprocess import to_class_indices
from fineseg.io.binary_mask import read_binary_mask
from fineseg.io.image import read_image
from fineseg.io.listing import index_images_by_stem
from fineseg.io.mask import read_label_map
from fineseg.ops.masks import FOREGROUND_THRESHOLD_UINT8
from fineseg.utils.stack import import_stack


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("exported", type=Path, nargs="*")
    args = parser.parse_args()
    image_paths = index_images_by_stem(args.data_root / "im")
    mask_paths = index_images_by_stem(args.data_root / "gt")

    import_stack()
    model, metadata = load_model(args.weights)
    network = BaselineNetwork(to_published_model(model), metadata)
    loaded = [fineseg.load(args.weights, engine=name) for name in ("auto", "onnxruntime")]
    predictors = {predictor.engine.summary: predictor for predictor in loaded}
    predictors |= {path.name: fineseg.load(path) for path in args.exported}
    agreements = {name: MaskAgreement(metadata) for name in ("plain", *predictors)}
    changed_fractions: dict[str, list[float]] = {name: [] for name in agreements}
    for stem, path in image_paths.items():
        rgb = read_image(path, "RGB", metadata.preprocessing.value_range)
        logits = network(torch.tensor(prepare_input(rgb, metadata)))
        baseline = postprocess_baseline_logits(logits, rgb.shape[:2], metadata)[0].numpy()
        mask_path = mask_paths[stem]
        target = (
            read_binary_mask(mask_path) > FOREGROUND_THRESHOLD_UINT8
            if metadata.is_binary
            else read_label_map(mask_path)
        )
        for name, agreement in agreements.items():
            prediction = predictors[name](rgb) if name in predictors else baseline
            agreement.add(to_class_indices(prediction, metadata), target)
            changed_fractions[name].append(
                compute_changed_pixel_fraction(prediction, baseline, metadata)
            )
    for name, agreement in agreements.items():
        changed = np.mean(changed_fractions[name])
        print(f"{name}: {agreement.compute_iou():.3%} IoU, {changed:.4%} of pixels changed")


if __name__ == "__main__":
    main()
