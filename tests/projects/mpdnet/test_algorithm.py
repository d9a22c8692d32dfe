"""The grouped-convolution network against a per-path implementation of the paper's Algorithm 1."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from fineseg.catalog import load_config
from fineseg.checkpoint.from_config import build_metadata
from fineseg.checkpoint.io import build_model
from fineseg.models.deploy import encode_decode, fuse_segmentor
from fineseg.utils.profiling import count_multiply_adds
from mpdnet.edges import compute_edge_labels
from toys import MPDNET, ROOT


def build_toy_model(tmp_path, paths=2, lateral="SeparableLateral"):
    (tmp_path / "toy.py").write_text(MPDNET)
    options = {"neck.paths": paths, "decode_head.paths": paths, "neck.lateral.type": lateral}
    cfg = load_config(tmp_path / "toy.py", {f"model.{k}": v for k, v in options.items()})
    torch.manual_seed(paths)
    model = build_model(build_metadata(cfg), None, ROOT).double()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def upsample(x, like):
    return F.interpolate(x, like.shape[-2:], mode="bilinear")


def run_algorithm_1(model, image):
    """Return the final logits and the list of each path's logits."""
    neck, head = model.neck, model.decode_head
    R, path_logits = model.backbone(image), []
    for i in range(head.paths):

        def select_path(tensor, i=i):
            return tensor.chunk(head.paths)[i]

        def apply_block(block, x, rate=1, select_path=select_path):
            weight, bn = select_path(block.conv.weight), block.norm
            groups = x.shape[1] // weight.shape[1]
            x = F.conv2d(x, weight, padding="same", dilation=rate, groups=groups)
            running = (
                (None, None)
                if bn.training
                else (select_path(bn.running_mean), select_path(bn.running_var))
            )
            return F.batch_norm(
                x, *running, select_path(bn.weight), select_path(bn.bias), bn.training
            ).relu()

        x = apply_block(neck.aspp.reduce, R[3])
        branches = [
            apply_block(b, x, r) for b, r in zip(neck.aspp.branches, (1, 6, 12, 18), strict=True)
        ]
        LC = [apply_block(neck.aspp.project, torch.cat(branches, 1))]
        for j in (2, 1, 0):
            x, lateral = R[j], neck.laterals[j]
            for block in lateral if isinstance(lateral, torch.nn.Sequential) else [lateral]:
                x = apply_block(block, x)
            LC.insert(0, x + upsample(LC[0], x))
        C = torch.cat([upsample(feature, LC[0]) for feature in LC], 1)
        classifiers = head.classifier.levels
        weight = torch.cat([select_path(conv.weight) for conv in classifiers], 1)
        path_logits.append(F.conv2d(C, weight, select_path(classifiers[0].bias)))
    logits = F.conv2d(torch.cat(path_logits, 1), head.conv_seg.weight, head.conv_seg.bias)
    return logits, path_logits


def make_batch(size):
    labels = torch.randint(0, 19, (2, size[0] // 8 + 1, size[1] // 8 + 1))
    labels = labels.repeat_interleave(8, 1).repeat_interleave(8, 2)[:, : size[0], : size[1]].clone()
    labels[:, :5] = 255
    samples = [SegDataSample(gt_sem_seg=PixelData(data=label[None].byte())) for label in labels]
    return torch.randn(2, 3, *size).double(), labels, samples


@pytest.mark.parametrize(
    ("paths", "size", "lateral"),
    [
        (1, (65, 97), "PlainLateral"),
        (2, (71, 50), "SeparableLateral"),
        (3, (45, 231), "PlainLateral"),
        (4, (227, 67), "SeparableLateral"),
        (8, (64, 64), "SeparableLateral"),
    ],
)
def test_logits_and_gradients_match_algorithm_1(tmp_path, paths, size, lateral):
    model = build_toy_model(tmp_path, paths, lateral).train()
    model.auxiliary_head = None
    image, labels, samples = make_batch(size)
    logits, path_logits = run_algorithm_1(model, image)
    resized = F.interpolate(labels[None].float(), logits.shape[2:], mode="nearest-exact")
    coarse_labels = resized[0].long()
    expected = F.cross_entropy(upsample(logits, labels), labels, ignore_index=255) + 0.1 * sum(
        F.cross_entropy(path, coarse_labels, ignore_index=255) for path in path_logits
    )
    loss = model.parse_losses(model.loss(image, samples))[0]
    torch.testing.assert_close(model(image), logits, atol=1e-9, rtol=0)
    torch.testing.assert_close(loss, expected, atol=1e-8, rtol=0)
    gradients = [torch.autograd.grad(value, list(model.parameters())) for value in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-7)

    model.eval()
    deployed = encode_decode(fuse_segmentor(model), image)
    torch.testing.assert_close(deployed, run_algorithm_1(model, image)[0], atol=1e-9, rtol=1e-9)


def test_edge_decoder_is_training_only(tmp_path):
    model = build_toy_model(tmp_path).train()
    image, _, samples = make_batch((64, 64))
    losses = model.loss(image, samples)
    edge_gradient = torch.autograd.grad(losses["aux.loss_edge"], model.backbone.conv1.weight)[0]
    assert edge_gradient.abs().max() > 1e-4

    expected_logits = model.eval().predict(image)[0].seg_logits.data
    model.auxiliary_head.path.register_forward_hook(lambda *_: pytest.fail("The edge decoder ran"))
    torch.testing.assert_close(model.predict(image)[0].seg_logits.data, expected_logits)
    assert not any("auxiliary" in key for key in fuse_segmentor(model).state_dict())


@pytest.mark.parametrize("seed", range(6))
def test_edge_labels_mark_pixels_near_another_class(seed):
    rng, width = np.random.default_rng(seed), 1 + seed % 2
    labels = rng.choice([0, 0, 0, 3, 255], (4, 5)).repeat(3, 0).repeat(3, 1)
    expected = np.full_like(labels, 255)
    for y, x in np.argwhere(labels != 255):
        neighborhood = labels[max(0, y - width) : y + width + 1, max(0, x - width) : x + width + 1]
        expected[y, x] = bool(set(neighborhood.flat) - {labels[y, x], 255})
    np.testing.assert_array_equal(
        compute_edge_labels(torch.tensor(labels)[None], width)[0], expected
    )


def test_multiply_adds_match_paper():
    model = fuse_segmentor(build_model(build_metadata(load_config("mpdnet_r50")), None, ROOT))
    image = torch.zeros(1, 3, 768, 1536)
    assert count_multiply_adds(lambda: model(image)) / 1e9 == pytest.approx(118.84, rel=0.04)
