"""fineseg's modules combined with mmseg's: each combination trains or raises `UserError`."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmseg.registry import DATASETS, MODELS
from torchvision.ops import sigmoid_focal_loss

from fineseg.benchmark.context import to_published_model
from fineseg.catalog import CONFIG_DIRECTORY, load_config
from fineseg.errors import UserError
from fineseg.models.deploy import convert_modules, encode_decode, fuse_segmentor
from toys import MPDNET, UDUN, generate_sample, save_image

NETWORKS = ("udun", "mpdnet")
SIZE = (56, 72)
LABEL_TRANSFORMS = {
    "udun": [dict(type="LoadMask", soft=True), dict(type="TrunkStructureLabels")],
    "mpdnet": [dict(type="LoadLabels")],
}
MMSEG_PIPELINE = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="RandomResize", scale=(80, 64), ratio_range=(0.8, 1.2), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(48, 48), cat_max_ratio=0.95),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]
CE = dict(type="CrossEntropyLoss")
LOSSES = {
    "cross-entropy": CE,
    "sigmoid": dict(CE, use_sigmoid=True),
    "tversky": dict(type="TverskyLoss"),
    "dice": dict(type="DiceLoss"),
    "softmax-dice": dict(type="DiceLoss", use_sigmoid=False),
    "focal": dict(type="FocalLoss"),
    "ohem": dict(type="OhemCrossEntropy", min_kept=100),
    "lovasz": dict(type="LovaszLoss", reduction="none"),
    "hausdorff": dict(type="HuasdorffDisstanceLoss"),
}
BINARY_LOSSES = {
    "hinge": dict(type="LovaszLoss", loss_type="binary", reduction="none"),
    "boundary": dict(type="BoundaryLoss"),
    "soft-iou": dict(type="SoftIoULoss"),
}
REPVGG = dict(
    type="mmpretrain.RepVGG",
    arch=dict(
        num_blocks=[1] * 4,
        width_factor=[0.125] * 4,
        group_layer_map=None,
        se_cfg=None,
        stem_channels=8,
    ),
    out_indices=(0, 1, 2, 3),
    deploy=True,
)
INSTANCE_NORM = dict(type="IN")
UPSCALING_PIPELINE = [
    *MMSEG_PIPELINE[:2],
    dict(type="Resize", scale=(160, 160)),
    MMSEG_PIPELINE[-1],
]


def make_fcn(in_index, in_channels, **kwargs):
    head = dict(type="FCNHead", in_index=in_index, in_channels=in_channels, channels=4)
    return {**head, "num_convs": 1, "num_classes": 2, **kwargs}


def make_cases(name, networks, loss_key, module_name, overrides, pipeline=None):
    """Return cases where, with `overrides`, loss `loss_key` must reach `module_name`."""
    networks = [networks] if isinstance(networks, str) else networks
    return [
        pytest.param(n, loss_key, module_name, overrides, pipeline, id=f"{n}-{name}")
        for n in networks
    ]


def make_loss_cases(name, loss, networks=NETWORKS):
    loss = dict(loss, loss_name="loss_swapped") if loss["type"] != "SoftIoULoss" else loss
    loss_key = loss.get("loss_name", "loss_iou")
    main = {"decode_head.loss_decode": loss}
    yield from make_cases(name, networks, f"decode.{loss_key}", "decode_head.conv_seg", main)
    if name not in ("cross-entropy", "tversky", "focal", "boundary"):  # one loss of each type
        return
    side = {"decode_head.loss_side": loss}
    yield from make_cases(
        f"side-{name}", "udun", "decode.loss_structure", "decode_head.structure", side
    )
    edge = {"auxiliary_head.loss_decode": loss}
    yield from make_cases(f"edge-{name}", "mpdnet", f"aux.{loss_key}", "auxiliary_head", edge)
    if "mpdnet" in networks:
        path = {"decode_head.loss_path": loss}
        yield from make_cases(f"path-{name}", "mpdnet", "decode.loss_paths", "neck", path)


def make_ohem_overrides(**overrides):
    ohem = dict(type="OHEMPixelSampler", min_kept=500, **overrides)
    return {"decode_head.sampler": ohem, "decode_head.loss_decode": [CE, LOSSES["dice"]]}


def get_base_pipeline(name):
    """Return a pipeline with the base config's last transform, which sets the label dtype."""
    steps = Config.fromfile(CONFIG_DIRECTORY / "_base_" / "datasets" / f"{name}.py").train_pipeline
    return [dict(type="LoadPhoto"), dict(type="LoadLabels"), steps[-1]]


# fmt: off
TRAINABLE_CASES = [
    *(row for name, loss in LOSSES.items() for row in make_loss_cases(name, loss)),
    *(row for name, loss in BINARY_LOSSES.items() for row in make_loss_cases(name, loss, ["udun"])),
    *make_cases("class-weights", "mpdnet", "decode.loss_ce", "decode_head",
        {"decode_head.loss_decode": dict(CE, class_weight=[1.0, 2, 3], avg_non_ignore=True)}),
    *make_cases("ohem-sampler", NETWORKS, "decode.loss_ce", "decode_head.conv_seg",
        make_ohem_overrides(thresh=0.7)),
    *make_cases("ohem-by-loss", NETWORKS, "decode.loss_ce", "decode_head.conv_seg",
        make_ohem_overrides()),
    *make_cases("one-channel", "mpdnet", "decode.loss_ce", "decode_head",
        {"decode_head.num_classes": 2, "decode_head.out_channels": 1}),
    *make_cases("standard-pipeline", "udun", "decode.loss_trunk", "decode_head.trunk", {},
        MMSEG_PIPELINE),
    *make_cases("standard-pipeline", "mpdnet", "decode.loss_ce", "decode_head", {}, MMSEG_PIPELINE),
    *(row for base in ("camvid", "cityscapes", "ade20k", "dis5k") for row in make_cases(
        f"mmseg-model-on-{base}", "mpdnet", "decode.loss_ce", "decode_head",
        {"type": "EncoderDecoder", "neck": None, "auxiliary_head": None,
         "decode_head": make_fcn(3, 32)},
        get_base_pipeline(base))),
    *make_cases("mmseg-head", "udun", "decode.loss_ce", "neck.trunk.HR3",
        {"decode_head": make_fcn(4, 6)}),
    *make_cases("mmseg-head", "mpdnet", "decode.loss_ce", "neck", {"decode_head": make_fcn(0, 12)}),
    *make_cases("mmseg-aux", "udun", "aux.loss_ce", "auxiliary_head",
        {"auxiliary_head": make_fcn(-1, 4)}),
    *make_cases("mmseg-aux", "mpdnet", "aux.loss_ce", "auxiliary_head",
        {"auxiliary_head": make_fcn(6, 16)}),
    *make_cases("fcn-on-dual-size", "udun", "decode.loss_ce", "backbone.classifiers.0.layer4",
        {"neck": None,
         "decode_head": make_fcn((5, 10), (32, 32), input_transform="resize_concat")}),
    *make_cases("mmseg-neck", "mpdnet", "decode.loss_ce", "neck", {
        "neck": dict(type="FPN", in_channels="backbone", out_channels=12, num_outs=4),
        "auxiliary_head.in_channels": [12] * 4}),
    *make_cases("no-neck", "mpdnet", "decode.loss_ce", "backbone",
        {"neck": None, "decode_head.in_channels": [8, 32], "decode_head.in_index": [1, 3]}),
    *make_cases("dropout", NETWORKS, "loss", "decode_head", {"decode_head.dropout_ratio": 0.1}),
    *make_cases("instance-norm", "udun", "loss", "decode_head",
        {"neck.norm_cfg": INSTANCE_NORM, "decode_head.norm_cfg": INSTANCE_NORM},
        UPSCALING_PIPELINE),
    *make_cases("instance-norm", "mpdnet", "loss", "neck", {"neck.norm_cfg": INSTANCE_NORM}),
    *make_cases("no-norm", "udun", "loss", "neck",
        {"neck.norm_cfg": None, "decode_head.norm_cfg": None}),
    *make_cases("repvgg", "udun", "loss", "backbone", {"backbone.backbone": REPVGG}),
    *make_cases("repvgg", "mpdnet", "loss", "backbone", {"backbone": REPVGG}),
]
ONE_CHANNEL = {"out_channels": 1, "threshold": 0.5}
INVALID_CASES = [
    ("udun", {"decode_head.loss_decode": dict(type="KLDivLoss")}, "KLDivLoss cannot train UDUN"),
    ("udun", {"decode_head.loss_side": dict(type="SiLogLoss")}, "SiLogLoss cannot train UDUN"),
    ("udun", {"decode_head.num_classes": 3}, "use a head such as MPDHead"),
    ("udun", {"backbone": dict(type="ResNet", depth=18)}, "inside DualSizeBackbone"),
    ("mpdnet", {"decode_head.loss_decode": dict(CE, use_mask=True)}, "CrossEntropyLoss cannot"),
    ("mpdnet", {"decode_head.loss_path": dict(type="SoftBCELoss")}, "there are 3 classes"),
    ("mpdnet", {"decode_head.in_index": 0}, "`in_index` as a list"),
    ("mpdnet", {"decode_head": make_fcn(0, 12, **ONE_CHANNEL)},
     "CrossEntropyLoss applies a softmax"),
    ("udun", {"auxiliary_head": [make_fcn(0, 6, **ONE_CHANNEL, loss_decode=LOSSES["tversky"])]},
     "TverskyLoss applies a softmax.*out_channels=2"),
    ("udun", {"decode_head": make_fcn(0, 6, **ONE_CHANNEL, loss_decode=LOSSES["dice"])},
     "DiceLoss would treat that channel as the background"),
]
# fmt: on


@pytest.fixture(scope="module")
def build_model(tmp_path_factory):
    @cache
    def load_toy_model_cfg(network):
        path = tmp_path_factory.mktemp(network) / "toy.py"
        path.write_text({"udun": UDUN, "mpdnet": MPDNET}[network])
        options = {"model.decode_head.num_classes": 2 + (network == "mpdnet")}
        return load_config(path, options).model

    def build_model(network, overrides):
        model = copy.deepcopy(load_toy_model_cfg(network))
        model.data_preprocessor.update(size=None, size_divisor=32)
        for key, value in overrides.items():
            *parents, name = key.split(".")
            node = model
            for parent in parents:
                node = node[parent]
            node[name] = copy.deepcopy(value)
        torch.manual_seed(0)
        model = revert_sync_batchnorm(MODELS.build(model))
        model.init_weights()
        return model

    return build_model


@pytest.fixture(scope="module")
def make_batch(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for index in range(2):
        image, labels = generate_sample(index, SIZE)
        save_image(root / "im" / f"{index}.jpg", image)
        save_image(root / "gt" / f"{index}.png", labels)

    def make_batch(model, pipeline):
        np.random.seed(0)
        data_prefix = dict(img_path="im", seg_map_path="gt")
        dataset = dict(type="BaseSegDataset", data_root=str(root), data_prefix=data_prefix)
        samples = DATASETS.build(dict(dataset, pipeline=pipeline))
        return model.data_preprocessor(pseudo_collate([samples[0], samples[1]]), True)

    return make_batch


def get_fineseg_pipeline(network):
    return [dict(type="LoadPhoto"), *LABEL_TRANSFORMS[network], dict(type="PackInputs")]


@pytest.mark.parametrize(
    ("network", "loss_key", "module_name", "overrides", "pipeline"), TRAINABLE_CASES
)
def test_swapped_module_gets_gradient(
    build_model, make_batch, network, loss_key, module_name, overrides, pipeline
):
    model = build_model(network, overrides)
    data = make_batch(model, pipeline or get_fineseg_pipeline(network))
    losses = model.parse_losses(model(**data, mode="loss"))[1]
    losses[loss_key].backward()
    gradients = [
        p.grad for p in model.get_submodule(module_name).parameters() if p.grad is not None
    ]
    assert 1e-7 < torch.cat([gradient.flatten() for gradient in gradients]).abs().max() < np.inf
    assert 0 <= losses["decode.acc_seg"] <= 100

    if not any("loss" in key for key in overrides):  # conversions must preserve the output
        with torch.no_grad():
            image, model = data["inputs"][:1], model.eval()
            expected = encode_decode(model, image)
            for convert in (fuse_segmentor, to_published_model):
                error = (encode_decode(convert(model), image) - expected).abs().max()
                assert error < 1e-3 * expected.abs().max()


@pytest.mark.parametrize(("network", "overrides", "message"), INVALID_CASES)
def test_invalid_config_raises_on_build(build_model, network, overrides, message):
    with pytest.raises(UserError, match=message):
        build_model(network, overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"auxiliary_head": make_fcn(2, 16)}, "FCNHead expects 16 channels at in_index=2"),
        ({"decode_head": make_fcn(8, 12)}, "FCNHead expects 12 channels at in_index=8"),
        ({"decode_head.channels": 5}, r"MPDHead expects \[10, 10, 10, 10\] channels"),
    ],
)
def test_channel_mismatch_lists_feature_channels(build_model, make_batch, overrides, message):
    model = build_model("mpdnet", overrides)
    with pytest.raises(UserError, match=rf"{message}.*\[12, 12, 12, 12, 4, 8, 16, 32\]"):
        model(**make_batch(model, MMSEG_PIPELINE), mode="loss")


def test_inference_only_model_skips_loss_check(build_model):
    overrides = {"decode_head": make_fcn(0, 12, **ONE_CHANNEL), "train_cfg": None}
    assert build_model("mpdnet", overrides).out_channels == 1


@pytest.mark.parametrize(
    ("network", "loss"),
    [(network, loss) for network in NETWORKS for loss in LOSSES if loss != "hausdorff"]
    + [("udun", loss) for loss in BINARY_LOSSES],
)
def test_loss_gradient_points_to_target_and_skips_padding(build_model, network, loss):
    overrides = {"decode_head.loss_decode": {**LOSSES, **BINARY_LOSSES}[loss]}
    head = build_model(network, overrides).decode_head
    target = torch.randint(head.num_classes, (2, 6, 7))
    target[:, 5] = 255
    logits = (0.01 * torch.randn(2, head.out_channels, 6, 7)).requires_grad_()
    loss_target = target.float() if network == "udun" else target
    value, _ = head.compute_decode_losses(logits, loss_target).values()
    value.backward()
    assert not logits.grad[:, :, 5].any()
    assert head.compute_decode_losses(-1e4 * logits.grad, loss_target)["acc_seg"] == 100


@pytest.mark.parametrize("network", NETWORKS)
def test_focal_loss_matches_torchvision(build_model, network):
    focal = dict(type="FocalLoss", alpha=0.25, gamma=1.5, loss_weight=2.0)
    head = build_model(network, {"decode_head.loss_decode": focal}).decode_head
    labels = torch.randint(head.num_classes, (2, 5, 7))
    logits = torch.randn(2, head.out_channels, 5, 7)
    one_hot = torch.nn.functional.one_hot(labels).movedim(-1, 1)[:, -head.out_channels :].float()
    expected = 2 * sigmoid_focal_loss(logits, one_hot, 0.25, 1.5, "mean")
    torch.testing.assert_close(head.compute_decode_losses(logits, labels)["loss_focal"], expected)


def test_accuracy_excludes_ignored_pixels(build_model):
    logits, target = torch.tensor([[[[3.0, -1, 2, 2, 2]]]]), torch.tensor([[[0.9, 1, 0, 1, 255]]])
    assert (
        build_model("udun", {}).decode_head.compute_decode_losses(logits, target)["acc_seg"] == 50
    )


def test_derived_soft_labels_match_pipeline_labels(build_model, make_batch):
    model = build_model("udun", {}).eval()
    mmseg_pipeline = [MMSEG_PIPELINE[index] for index in (0, 1, -1)]
    derived, loaded = (
        model(**make_batch(model, p), mode="loss")
        for p in (mmseg_pipeline, get_fineseg_pipeline("udun"))
    )
    torch.testing.assert_close(derived, loaded, rtol=0, atol=0)


def test_non_binary_labels_are_reported(build_model, make_batch):
    model = build_model("udun", {})
    data = make_batch(model, MMSEG_PIPELINE)
    labels = data["data_samples"][1].gt_sem_seg.data
    labels[labels == 1] = 255
    with pytest.warns(UserWarning, match="If 255 is your foreground"):
        model(**data, mode="loss")
    labels[0, 0, 0] = 7
    with pytest.raises(UserError, match=r"1.png contains the label 7"):
        model(**data, mode="loss")


@pytest.mark.parametrize("network", NETWORKS)
def test_dropout_is_training_only(build_model, network):
    model, image = (
        build_model(network, {"decode_head.dropout_ratio": 0.5}),
        torch.randn(2, 3, *SIZE),
    )
    assert not torch.equal(model(image), model(image))
    assert torch.equal(model.eval()(image), model(image))


@pytest.mark.parametrize("method_name", ["deploy", "as_published"])
@pytest.mark.parametrize("network", NETWORKS)
def test_conversion_does_not_mutate_module(build_model, network, method_name):
    model = build_model(network, {"decode_head.recompute": True} if network == "udun" else {})

    def take_snapshot():
        attributes = [{k: repr(v) for k, v in vars(module).items()} for module in model.modules()]
        return [type(module) for module in model.modules()], attributes

    before = take_snapshot()
    converted = [
        getattr(module, method_name)() for module in model.modules() if hasattr(module, method_name)
    ]
    assert converted
    assert take_snapshot() == before


def test_non_finite_output_error_names_image(build_model, make_batch):
    model = build_model("udun", {}).eval()
    data = make_batch(model, get_fineseg_pipeline("udun"))
    data["inputs"][1, 0, 0, 0] = np.nan
    with pytest.raises(UserError, match=r"1.jpg is not finite"):
        model(**data, mode="predict")


def test_deploy_allows_unresolved_annotation():
    class Deployable(torch.nn.Module):
        def deploy(self) -> OnlyForTypeChecking:  # noqa: F821
            return torch.nn.Identity()

    assert type(convert_modules(Deployable(), "deploy")) is torch.nn.Identity
