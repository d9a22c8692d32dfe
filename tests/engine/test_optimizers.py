"""Merged groups and batched updates, against mmengine's groups and per-tensor updates."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from torch import nn

from fineseg.checkpoint.io import read_checkpoint
from fineseg.engine.hooks.evaluation import FiniteOutputHook
from fineseg.engine.optimizers import MuonAdamW, tune_optim_wrapper
from fineseg.engine.resume import migrate_optimizer_state
from toys import ROOT, UDUN, copy_format_1_run, interrupt_at_step, run_cli, write_split

STORED = ROOT / "tests" / "stored"
OPTIMIZERS = {
    "SGD": dict(type="SGD", lr=0.05, momentum=0.9, weight_decay=5e-4, nesterov=True),
    "Adam": dict(type="Adam", lr=0.01, weight_decay=0.01),
    "AdamW": dict(type="AdamW", lr=0.01, weight_decay=0.05),
    "MuonAdamW": dict(type="MuonAdamW", lr=0.02, weight_decay=0.05),
}
PARAMWISE = dict(custom_keys={"0.": dict(lr_mult=0.1, muon=False)}, norm_decay_mult=0)


class PerTensorMuon(MuonAdamW):
    """The paper's update, one tensor at a time."""

    @torch.no_grad()
    def _update_matrices(self):
        for group in self.param_groups:
            (weight,), beta = group["params"], group["betas"][0]
            if not group.get("muon", True) or weight.ndim < 2 or min(weight.shape[:2]) == 1:
                continue
            momentum = self._get_momentum(weight).lerp_(weight.grad, 1 - beta)
            x = weight.grad.lerp(momentum, beta).flatten(1).double()
            x = x / (x.norm() + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(group["lr"] * 0.2 * max(x.shape) ** 0.5 * x.reshape(weight.shape))
            weight.grad = None


@pytest.fixture(autouse=True)
def mmseg_scope(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with DefaultScope.overwrite_default_scope("mmseg"):
        yield


def build_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)]
    layers += [nn.Conv2d(8, 20, 1), nn.Conv2d(20, 6, 1), nn.Conv2d(6, 6, 3, groups=6)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def build_wrapper(model, name, tuned, paramwise=PARAMWISE):
    config = dict(optimizer=OPTIMIZERS[name], paramwise_cfg=paramwise, clip_grad=dict(max_norm=1))
    if tuned:
        return build_optim_wrapper(model, tune_optim_wrapper(config, mixed_precision=False))
    reference = {"foreach": False, **({"type": PerTensorMuon} if name == "MuonAdamW" else {})}
    return build_optim_wrapper(model, {**config, "optimizer": OPTIMIZERS[name] | reference})


def run_steps(model, wrapper, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        gradients = [
            torch.randn(parameter.shape, generator=generator) for parameter in model.parameters()
        ]
        pairs = zip(model.parameters(), gradients, strict=True)
        wrapper.update_params(sum((parameter * gradient).sum() for parameter, gradient in pairs))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_batched_updates_match_per_tensor_updates(name):
    models, group_counts = (build_model(), build_model()), []
    for model, tuned in zip(models, (False, True), strict=True):
        wrapper = build_wrapper(model, name, tuned)
        group_counts.append(len(wrapper.optimizer.param_groups))
        run_steps(model, wrapper, range(5))
    assert group_counts == [14, 3]
    assert wrapper.optimizer.defaults["fused"]
    assert (models[0][2].weight - build_model()[2].weight).abs().max() > 1e-3
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_per_tensor_state_migrates_to_merged_channels_last_groups(name):
    expected = build_model().to(memory_format=torch.contiguous_format)
    reference_wrapper = build_wrapper(expected, name, tuned=False)
    run_steps(expected, reference_wrapper, range(3))
    checkpoint = {
        "meta": {"optimizer": f"{name} of 14 groups"},
        "optimizer": copy.deepcopy(reference_wrapper.state_dict()),
    }
    resumed = copy.deepcopy(expected).to(memory_format=torch.channels_last)
    wrapper = build_wrapper(resumed, name, tuned=True)
    assert migrate_optimizer_state(checkpoint, resumed, wrapper.optimizer)
    wrapper.load_state_dict(checkpoint["optimizer"])
    run_steps(expected, reference_wrapper, range(3, 6))
    run_steps(resumed, wrapper, range(3, 6))
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=2e-6, rtol=0)


def test_incompatible_optimizer_state_is_rejected():
    model = build_model()
    state = build_wrapper(model, "Adam", tuned=False).state_dict()
    checkpoint = {"meta": {"optimizer": "Adam of 14 groups"}, "optimizer": state}
    for other, name in ((model, "SGD"), (model[:3], "Adam")):
        optimizer = build_wrapper(other, name, tuned=True).optimizer
        assert not migrate_optimizer_state(checkpoint, other, optimizer)
        assert len(state["param_groups"]) == 14


def test_sgd_momentum_is_zero_after_a_skipped_first_step():
    model, scaler = build_model(), torch.amp.GradScaler("cpu")
    optimizer = build_wrapper(model, "SGD", tuned=True).optimizer
    scaler.scale(model(torch.full((2, 3, 12, 12), torch.inf)).sum()).backward()
    scaler.step(optimizer)
    assert len(optimizer.state) == 14
    assert not any(state["momentum_buffer"].any() for state in optimizer.state.values())


def test_explicit_settings_are_kept():
    config = dict(type="ApexOptimWrapper", constructor="LayerDecayOptimizerConstructor")
    assert tune_optim_wrapper(config, mixed_precision=True) == config
    config = dict(optimizer=dict(type="AdamW", foreach=True))
    wrapper = build_optim_wrapper(build_model(), tune_optim_wrapper(config, False))
    assert (wrapper.optimizer.defaults["foreach"], wrapper.optimizer.defaults["fused"]) == (
        True,
        None,
    )


def resume_and_get_state(monkeypatch, *arguments):
    """Return the optimizer's state by parameter name, and its learning rates, on resume."""
    states, learning_rates = {}, []

    def record_state(self, runner):
        optimizer = runner.optim_wrapper.optimizer
        learning_rates.extend(group["lr"] for group in optimizer.param_groups)
        for name, parameter in runner.segmentor.named_parameters():
            states[name] = copy.deepcopy(optimizer.state[parameter])

    monkeypatch.setattr(FiniteOutputHook, "before_train", record_state)
    run_cli("train", *arguments, "--resume")
    return states, learning_rates


def assert_same_state(states, stored):
    assert len(states) == len(stored["state"]) > 50
    for index, state in enumerate(states.values()):
        expected = {key: value.float() for key, value in stored["state"][index].items()}
        torch.testing.assert_close(state, expected, atol=0, rtol=0)


def test_format_1_checkpoint_restores_optimizer_state(monkeypatch):
    data = copy_format_1_run(Path("run"))
    shutil.copy("run/toy.py", "toy.py")
    arguments = ("toy.py", "--data", data, "--work-dir", "run", "--steps", 3)
    states, _ = resume_and_get_state(monkeypatch, *arguments)
    assert_same_state(states, read_checkpoint(STORED / "format_1/run/iter_2.pth")["optimizer"])


def test_format_2_checkpoint_restores_optimizer_state(monkeypatch):
    checkpoint = read_checkpoint(STORED / "format_2/iter_40.pth")
    write_split(Path("flat"), 6)
    Path("toy.py").write_text(UDUN + "model['decode_head'] = dict(widths, threshold=0.4)")
    options = ("--own-scale", "--size", 64, "--steps", 1)
    run_cli("train", "toy.py", "--data", "flat", "--classes", "retina,vessel", *options)
    work_dir = Path("work_dirs/toy_flat")
    shutil.copy(STORED / "format_2/iter_40.pth", work_dir / "iter_1.pth")
    states, learning_rates = resume_and_get_state(
        monkeypatch, "toy.py", "--data", "flat", "--steps", 42
    )
    assert len(checkpoint["optimizer"]["param_groups"]) == 346
    assert (
        learning_rates[1] == pytest.approx(10 * learning_rates[0])
        and len(learning_rates) == 2
        and learning_rates[0] > 0
    )
    assert_same_state(states, checkpoint["optimizer"])


def test_state_is_kept_when_an_override_merges_groups(monkeypatch):
    write_split(Path("flat"), 6)
    Path("toy.py").write_text(UDUN)
    with interrupt_at_step(2):
        run_cli("train", "toy.py", "--data", "flat", "--size", 64, "--steps", 8)
    stored = read_checkpoint("work_dirs/toy_flat/iter_2.pth")["optimizer"]
    options = ("--cfg-options", "optim_wrapper.paramwise_cfg=None")
    states, learning_rates = resume_and_get_state(monkeypatch, "toy.py", "--data", "flat", *options)
    assert learning_rates == [pytest.approx(stored["param_groups"][1]["lr"])]
    assert_same_state(states, stored)
