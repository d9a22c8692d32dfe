"""Time models and a baseline U-Net, interleaved, in the backend that `predict` uses.

    python benchmarks/latency.py 1024x1024 udun_lite udun_r50 unet:resnet18

`unet:ENCODER` is the U-Net of benchmarks/unet.py, with the first model's classes. Weights are
random, so nothing is downloaded. Each model is timed from uint8 to logits, and to its prediction.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from fineseg.catalog import load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model
from fineseg.inference.backends.selection import BackendSelector
from fineseg.inference.onnx.graph import generate_probe_image
from fineseg.models.deploy import InferenceNetwork, fuse_segmentor
from fineseg.utils.devices import CPU
from fineseg.utils.profiling import measure_interleaved_medians

UNET_PREFIX = "unet:"


class UNet(nn.Module):
    """The baseline U-Net, with the two members that `InferenceNetwork` requires of a segmentor."""

    def __init__(self, encoder: str, out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.unet = smp.Unet(f"tu-{encoder}", encoder_weights=None, classes=out_channels)

    def encode_decode(self, images: Tensor, metas: object) -> Tensor:
        return self.unet(images)


def build_networks(names: list[str], size: tuple[int, int]) -> dict[str, InferenceNetwork]:
    networks = {}
    for name in names:
        is_unet = name.startswith(UNET_PREFIX)
        metadata = build_metadata(load_config(names[0] if is_unet else name)).with_input_size(size)
        if is_unet:
            channels = 1 if metadata.is_binary else len(metadata.classes)
            model = UNet(name.removeprefix(UNET_PREFIX), channels)
        else:
            model = build_model(metadata, None, Path(name))
        networks[name] = InferenceNetwork(fuse_segmentor(model), metadata)
    return networks


def print_latencies(backends: dict[str, Any], size: tuple[int, int], run_count: int) -> None:
    image, jobs = generate_probe_image(size), {}
    for name, backend in backends.items():
        backend(image)
        jobs[f"{name}, to logits"] = partial(backend.logits, image)
        jobs[f"{name}, to the prediction ({backend.summary})"] = partial(backend, image)
    for name, seconds in measure_interleaved_medians(jobs, CPU, run_count, seconds=1).items():
        print(f"{name}: {1000 * seconds:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("size", metavar="HEIGHTxWIDTH")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    height, width = map(int, args.size.split("x"))
    networks = build_networks(args.models, (height, width))
    backends = {
        name: BackendSelector(device=CPU).build_from_network(network)
        for name, network in networks.items()
    }
    print_latencies(backends, (height, width), args.runs)


if __name__ == "__main__":
    main()
