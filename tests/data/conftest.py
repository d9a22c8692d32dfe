import json
import re
import shlex
import zlib

import numpy as np
import pytest
from PIL import Image

from fineseg.cli import build_parser
from fineseg.cli.options import parse_data_options
from fineseg.data.scan import scan_dataset
from fineseg.errors import UserError


@pytest.fixture
def add_pair(tmp_path):
    """Write a random image seeded by its path, and a mask with one vertical band per value."""

    def add(
        name, values=(0, 255), image_dir="data/im", mask_dir="data/gt", suffix="png", palette=None
    ):
        rng = np.random.default_rng(zlib.crc32(f"{image_dir}/{name}".encode()))
        image = Image.fromarray(rng.integers(0, 256, (4, 5, 3), np.uint8)).resize((120, 96))
        bands = np.array(values, np.uint8)[np.arange(120) * len(values) // 120]
        mask = Image.fromarray(np.stack([bands] * 96))
        if palette:
            mask.putpalette(np.array(palette, np.uint8).tobytes())
        paths = tmp_path / image_dir / f"{name}.jpg", tmp_path / mask_dir / f"{name}.{suffix}"
        for content, path in zip((image, mask), paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            content.save(path)
        return paths

    return add


@pytest.fixture
def data_root(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def write_file(data_root):
    """Write text, JSON, bytes, an array or an image. The default is a random 64 × 48 image."""

    def write(name, content=None):
        path = data_root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            content = np.random.default_rng(zlib.crc32(name.encode())).integers(
                0, 256, (48, 64, 3), np.uint8
            )
        if isinstance(content, dict | list):
            content = json.dumps(content)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        else:
            (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path)
        return path

    return write


@pytest.fixture
def scan_labels(data_root):
    """Scan `data_root` with `cli_options`. Return the scan, and the label maps by image stem."""

    def run(cli_options="", schema=None):
        args = build_parser().parse_args(["check", str(data_root), *shlex.split(cli_options)])
        scan = scan_dataset(
            data_root, parse_data_options(args), schema, decode_images=True
        ).require_valid()
        return scan, {path.stem: scan.label_schema.read(mask) for path, mask in scan.sample_infos}

    return run


@pytest.fixture
def get_suggestions(scan_labels):
    """Return the CLI options that the ambiguity error suggests."""

    def get(cli_options=""):
        with pytest.raises(UserError) as exc_info:
            scan_labels(cli_options)
        return re.findall(r"\n  - .*?: (--.*)", str(exc_info.value))

    return get
