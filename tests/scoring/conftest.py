import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def root_dir(tmp_path):
    """Create masks in targets/SET/gt, and three methods' predictions in preds/METHOD/SET."""
    rng = np.random.default_rng(0)
    for set_name, count in (("TE1", 6), ("TE2", 4), ("TR", 1)):
        for index in range(count):
            target = np.zeros((40, 60), np.uint8)
            target[8 : 20 + 2 * index, 10 + index : 45] = 255
            files = {f"targets/{set_name}/gt": target, f"targets/{set_name}/im": 255 - target}
            for method, shift in (("best", 1), ("middle", 4), ("worst", 12)):
                if set_name != "TR":
                    noisy = np.roll(target, shift, 1) * 0.8 + rng.uniform(0, 50, target.shape)
                    files[f"preds/{method}/{set_name}"] = noisy.astype(np.uint8)
            for directory, array in files.items():
                (tmp_path / directory).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(tmp_path / directory / f"{index}#a.b.png")
    return tmp_path
