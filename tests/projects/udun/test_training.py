import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmcv.transforms import Compose
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS
from mmseg.registry import MODELS

from fineseg.catalog import load_config
from toys import UDUN, generate_sample, save_image


@pytest.fixture
def cfg(tmp_path):
    (tmp_path / "toy.py").write_text(UDUN)
    return load_config(tmp_path / "toy.py")


def make_batch(cfg, directory, sizes):
    pipeline = Compose([*cfg.train_pipeline[:2], *cfg.train_pipeline[-2:]])
    samples = []
    for index, size in enumerate(sizes):
        image, labels = generate_sample(index, size)
        paths = (
            save_image(directory / "a.png", image),
            save_image(directory / "b.png", labels * 255),
        )
        samples.append(pipeline({"img_path": paths[0], "seg_map_path": paths[1]}))
    return pseudo_collate(samples)


def test_loss_is_half_sum_of_three_bces_and_iou(cfg, tmp_path):
    model = MODELS.build(cfg.model).eval()
    batch = model.data_preprocessor(make_batch(cfg, tmp_path, [(64, 64)] * 2), training=True)
    labels = torch.stack([sample.gt_soft_maps.data for sample in batch["data_samples"]]) / 255
    mask, trunk, structure = labels.split(1, 1)
    logits = model.decode_head.compute_all_logits(model.extract_feat(batch["inputs"]))
    bce, p = F.binary_cross_entropy_with_logits, logits.mask.sigmoid()
    iou = ((p * mask).sum((2, 3)) + 1) / ((p + mask - p * mask).sum((2, 3)) + 1)
    expected = (
        bce(logits.trunk, F.interpolate(trunk, (8, 8), mode="bilinear"))
        + bce(logits.structure, structure)
        + bce(logits.mask, mask)
        + (1 - iou).mean()
    ) / 2
    torch.testing.assert_close(model.parse_losses(model(**batch, mode="loss"))[0], expected)


def test_padding_gets_no_gradient(cfg, tmp_path):
    model = MODELS.build(cfg.model)
    model.decode_head.conv_seg.weight.data.zero_()  # so that no sigmoid saturates
    batch = model.data_preprocessor(make_batch(cfg, tmp_path, [(64, 64), (40, 64)]), training=True)
    gradients = []
    model.decode_head.conv_seg.register_full_backward_hook(lambda m, i, o: gradients.extend(o))
    model.parse_losses(model(**batch, mode="loss"))[0].backward()
    assert not gradients[0][1, 0, 40:].any()
    assert gradients[0][1, 0, :40].all()


def test_schedule_is_triangular_and_stem_is_frozen():
    cfg = load_config("udun_r18")
    model = MODELS.build(cfg.model)
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    schedulers = [
        PARAM_SCHEDULERS.build(
            scheduler_cfg, default_args={"optimizer": wrapper, "epoch_length": 10}
        )
        for scheduler_cfg in cfg.param_scheduler
    ]
    learning_rates = []
    for _ in range(480):
        groups = wrapper.optimizer.param_groups
        learning_rates.append((groups[-1]["lr"], groups[5]["lr"]))
        wrapper.optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    triangle = 0.05 * (1 - np.abs(np.linspace(-1, 1, 480)))
    np.testing.assert_allclose(learning_rates, np.outer(triangle, (1, 0.1)), atol=2.5e-4)
    frozen_names = [
        name.split(".", 3)[3] for name, p in model.named_parameters() if not p.requires_grad
    ]
    assert frozen_names == ["conv1.weight", "bn1.weight", "bn1.bias"]
