"""Muon (Jordan et al., 2024), and optimizer wrappers that need few operators and no host read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.optim import AmpOptimWrapper, DefaultOptimWrapperConstructor, OptimWrapper
from mmseg.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIMIZERS
from torch import Tensor, nn

from fineseg.models.layers import ConfigType

# The paper's polynomial, which is applied five times.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Iterations per Gram matrix. More on one matrix would amplify its rounding errors.
NEWTON_SCHULZ_ITERATIONS = (2, 3)
ADAMW_UPDATE_RMS = 0.2  # the typical RMS of AdamW's update, so both share one learning rate

FUSED_OPTIMIZERS = ("SGD", "Adam", "AdamW", "MuonAdamW")
# Keys of a parameter group that select a kernel and do not change the update rule.
IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")


def orthogonalize_(stacks: Sequence[Tensor]) -> None:
    """Set the singular values of each matrix to about one constant, in place.

    Each stack is N×rows×columns. All must have the same `min(rows, columns)`, so that their Gram
    matrices form one batch. The constant gives the elements an RMS of `ADAMW_UPDATE_RMS`.
    """
    targets = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    matrices, lengths = targets, [len(stack) for stack in stacks]
    for index, iterations in enumerate(NEWTON_SCHULZ_ITERATIONS):
        gram = torch.cat([x @ x.mT for x in matrices])
        if index == 0:  # the iteration converges only for a Frobenius norm of at most 1
            norm = gram.diagonal(dim1=1, dim2=2).sum(1).sqrt()[:, None, None] + 1e-7
            factors = _compute_whitening_matrix(gram / norm.square(), iterations) / norm
        else:
            factors = _compute_whitening_matrix(gram, iterations)
        matrices = [factor @ x for factor, x in zip(factors.split(lengths), matrices, strict=True)]
    for target, x in zip(targets, matrices, strict=True):
        torch.mul(x, ADAMW_UPDATE_RMS * x.shape[2] ** 0.5, out=target)


def _compute_whitening_matrix(gram: Tensor, iterations: int) -> Tensor:
    """Return the left factor that `iterations` Newton-Schulz steps apply to a matrix.

    It depends only on the Gram matrix, which is much smaller.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    if iterations == 1:
        return factor
    return _compute_whitening_matrix(factor @ gram @ factor, iterations - 1) @ factor


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Updates weight matrices by orthogonalized momentum (Muon), which converges faster.

    Biases, norms, and depthwise and single-output convolutions use AdamW. So does any group with
    `muon=False`, which `paramwise_cfg.custom_keys` can set. The state has AdamW's layout, so a run
    can resume from an AdamW checkpoint.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate of both update rules.
        betas: AdamW's betas. The first is also Muon's momentum.
        eps: AdamW's epsilon.
        weight_decay: The decoupled weight decay of both update rules.
        foreach, fused: Select AdamW's implementation, as in torch.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 2e-2,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.05,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, foreach=foreach, fused=fused)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        self._update_matrices()
        super().step()
        return loss

    @torch.no_grad()
    def _update_matrices(self) -> None:
        groups = [
            (group, weights)
            for group in self.param_groups
            if group.get("muon", True) and (weights := list(filter(_uses_muon, group["params"])))
        ]
        if not groups:
            return
        updates = _UpdateBuffer([weight for _, weights in groups for weight in weights])
        # `GradScaler` sets these two on a fused optimizer, which must then skip a step itself.
        is_finite: Any = 1.0
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            updates.flat.masked_fill_(found_inf.bool(), 0)
            is_finite = 1 - found_inf.reshape(())
        if (grad_scale := getattr(self, "grad_scale", None)) is not None:
            updates.flat.div_(grad_scale)

        for group, weights in groups:
            gradients, beta = updates.get_views(weights), group["betas"][0]
            momenta = [self._get_momentum(weight) for weight in weights]
            torch._foreach_mul_(momenta, 1 - (1 - beta) * is_finite)
            torch._foreach_add_(momenta, gradients, alpha=1 - beta)
            torch._foreach_lerp_(gradients, momenta, beta)  # Nesterov's direction
        for stacks in updates.stacks_by_gram_size.values():
            orthogonalize_(stacks)
        if found_inf is not None:
            updates.flat.mul_(is_finite)
        for group, weights in groups:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"] * is_finite)
            torch._foreach_add_(weights, updates.get_views(weights), alpha=-group["lr"])
            for weight in weights:
                weight.grad = None  # AdamW skips parameters without a gradient

    def _get_momentum(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            zeros = torch.zeros_like(weight)
            state.update(step=torch.tensor(0.0), exp_avg=zeros, exp_avg_sq=zeros.clone())
        return state["exp_avg"]


def _uses_muon(weight: Tensor) -> bool:
    return weight.grad is not None and weight.ndim > 1 and min(weight.shape[:2]) > 1


class _UpdateBuffer:
    """A copy of the gradients of `weights` in one tensor, with equal matrix shapes adjacent.

    Each view keeps its weight's memory format, which foreach kernels require. That only permutes
    the matrix's columns, and orthogonalization commutes with it.
    """

    def __init__(self, weights: Sequence[Any]) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            by_shape[len(weight), weight.numel() // len(weight)].append(weight)
        self.flat = weights[0].new_empty(sum(weight.numel() for weight in weights))
        self.stacks_by_gram_size: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._views: dict[Tensor, Tensor] = {}
        offset = 0
        for (rows, columns), members in by_shape.items():
            stack = self.flat[offset : offset + len(members) * rows * columns]
            self.stacks_by_gram_size[min(rows, columns)].append(stack.view(-1, rows, columns))
            for weight in members:
                is_row_major = weight.stride(0) == columns
                strides = weight.stride() if is_row_major else weight.contiguous().stride()
                self._views[weight] = self.flat.as_strided(weight.shape, strides, offset)
                offset += rows * columns
        torch._foreach_copy_(self.get_views(weights), [weight.grad for weight in weights])

    def get_views(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [self._views[weight] for weight in weights]


def tune_optim_wrapper(config: ConfigType, mixed_precision: bool) -> ConfigType:
    """Return an `optim_wrapper` config with the same update rule and fewer operators.

    A custom `type` or `constructor`, and an explicit `foreach` or `fused`, stay as they are.
    """
    config = dict(config)
    wrapper_type = config.get("type", "OptimWrapper")
    if wrapper_type == "AmpOptimWrapper" or (wrapper_type == "OptimWrapper" and mixed_precision):
        config["type"] = AsyncAmpOptimWrapper
    elif wrapper_type == "OptimWrapper":
        config["type"] = AsyncOptimWrapper
    if config.get("constructor") in (None, "DefaultOptimWrapperConstructor"):
        config["constructor"] = "MergedGroupsConstructor"
    return config


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """Builds one parameter group for each distinct set of options, with a fused update.

    The base class builds one group for each tensor, and torch batches only within a group.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        if _can_fuse(self.optimizer_cfg, model):
            self.optimizer_cfg: ConfigType = {**self.optimizer_cfg, "fused": True}
        wrapper = super().__call__(model)
        if isinstance(wrapper.optimizer, torch.optim.SGD):
            _initialize_momentum(wrapper.optimizer)
        return wrapper

    def add_params(
        self, params: list[ConfigType], module: nn.Module, prefix: str = "", **kwargs: Any
    ) -> None:
        super().add_params(params, module, prefix, **kwargs)
        if not prefix:  # the outermost call of the recursion
            params[:] = merge_param_groups(params)


def merge_param_groups(groups: Sequence[ConfigType]) -> list[ConfigType]:
    merged: list[tuple[ConfigType, dict[Tensor, None]]] = []  # a shared parameter is listed once
    for group in groups:
        options = {key: value for key, value in group.items() if key != "params"}
        parameters = next(
            (members for merged_options, members in merged if merged_options == options), None
        )
        if parameters is None:
            merged.append((options, parameters := {}))
        parameters.update(dict.fromkeys(group["params"]))
    return [{**options, "params": list(parameters)} for options, parameters in merged]


def _can_fuse(optimizer: ConfigType, model: nn.Module) -> bool:
    return (
        optimizer["type"] in FUSED_OPTIMIZERS
        and optimizer.keys().isdisjoint(IMPLEMENTATION_KEYS)
        and not optimizer.get("dampening")  # with it, zero momentum differs from no momentum
        and all(parameter.is_floating_point() for parameter in model.parameters())
    )


def _initialize_momentum(optimizer: torch.optim.SGD) -> None:
    """Fused SGD leaves its buffers uninitialized if `GradScaler` skips the first step."""
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault(
                    "momentum_buffer", torch.zeros_like(parameter)
                )


class AsyncOptimWrapper(OptimWrapper):
    """Leaves the gradient norm on the device, in `pending_scalars`, for `LossLoggingHook`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.pending_scalars: dict[str, Tensor] = {}

    def _clip_grad(self) -> None:
        parameters = [
            parameter
            for group in self.optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        if parameters and (norm := self.clip_func(parameters, **self.clip_grad_kwargs)) is not None:
            self.pending_scalars[self.grad_name] = norm

    def load_state_dict(self, state_dict: ConfigType) -> None:
        super().load_state_dict(state_dict)
        if isinstance(self.optimizer, torch.optim.SGD):
            _initialize_momentum(self.optimizer)


class AsyncAmpOptimWrapper(AsyncOptimWrapper, AmpOptimWrapper):
    """`AsyncOptimWrapper` with mixed precision."""
