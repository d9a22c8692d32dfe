"""Time parsing a COCO file of 100,000 polygons, and rasterizing its masks against reading PNGs."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from fineseg.data.layout import find_splits
from fineseg.data.scan import scan_dataset

IMAGE_COUNT, SHAPES_PER_IMAGE, CLASS_COUNT, POINT_COUNT = 12_500, 8, 80, 24
SIZE = WIDTH, HEIGHT = 640, 480
TIMED_IMAGE_COUNT = 300


def write_coco_dataset(data_root: Path) -> None:
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, POINT_COUNT, endpoint=False)
    Image.new("RGB", SIZE).save(data_root / "0.jpg")
    jpeg_bytes, images, annotations = (data_root / "0.jpg").read_bytes(), [], []
    for index in range(IMAGE_COUNT):
        (data_root / f"{index}.jpg").write_bytes(jpeg_bytes + str(index).encode())
        images.append({"id": index, "file_name": f"{index}.jpg", "width": WIDTH, "height": HEIGHT})
        for category in rng.integers(CLASS_COUNT, size=SHAPES_PER_IMAGE).tolist():
            radii = np.exp(rng.uniform(2, 5)) * rng.uniform(0.8, 1.2, (POINT_COUNT, 1))
            points = rng.uniform(0, SIZE) + radii * np.c_[np.cos(angles), np.sin(angles)]
            outline = points.clip(0, SIZE).round(2).ravel().tolist()
            annotations.append(
                {"image_id": index, "category_id": category, "segmentation": [outline]}
            )
    categories = [{"id": index, "name": f"class {index}"} for index in range(CLASS_COUNT)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (data_root / "annotations.json").write_text(json.dumps(document))


def main(data_root: Path, mask_directory: Path) -> None:
    write_coco_dataset(data_root)
    start = time.perf_counter()
    samples = find_splits(data_root).train
    opened = time.perf_counter()
    label_schema = scan_dataset(data_root).require_valid().label_schema
    print(
        f"open {opened - start:.1f} s, then check every sample {time.perf_counter() - opened:.1f} s"
    )

    annotations = [sample.mask for sample in samples[:TIMED_IMAGE_COUNT]]
    mask_paths = [mask_directory / f"{index}.png" for index in range(TIMED_IMAGE_COUNT)]
    for annotation, mask_path in zip(annotations, mask_paths, strict=True):
        Image.fromarray(label_schema.read(annotation)).save(mask_path)
    for name, sources in (("COCO", annotations), ("PNG", mask_paths)) * 2:
        start = time.perf_counter()
        for source in sources:
            label_schema.read(source)
        seconds = (time.perf_counter() - start) / TIMED_IMAGE_COUNT
        print(f"labels from {name}: {1000 * seconds:.2f} ms per image")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as data_root,
        tempfile.TemporaryDirectory() as mask_directory,
    ):
        main(Path(data_root), Path(mask_directory))
