"""Conversion of state_dicts saved by the UDUN authors' training script."""

from collections.abc import Iterator, Mapping

from torch import Tensor

_UNUSED_KEY_PREFIXES = ("dcm.convLR3.", "dcm.bnLR3.", "bkbone.fc.")


def matches_state_dict(state: Mapping[str, object]) -> bool:
    return any(str(key).removeprefix("module.") == "linear_t.weight" for key in state)


def infer_config_name(state: Mapping[str, Tensor]) -> str:
    def has_layer(layer: str) -> bool:
        return any(f"bkbone.{layer}." in key for key in state)

    depth = 50 if has_layer("layer1.0.conv3") else 34 if has_layer("layer1.2") else 18
    return f"udun_r{depth}_1xb8-48e_dis5k-1024x1024"


def remap_state_dict(source_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `source_state` with this package's key names. Unknown keys are unchanged."""
    state = {
        key.removeprefix("module."): value.float() if value.is_floating_point() else value
        for key, value in source_state.items()
    }
    layer_names = {"bkbone": "backbone.classifiers.0", **dict(_iter_standalone_conv_names())}
    for target, conv, norm in _iter_conv_bn_names():
        layer_names |= {conv: f"{target}.conv", norm: f"{target}.bn"}
        if f"{conv}.bias" in state and f"{norm}.running_mean" in state:
            # A bias before BN only shifts the mean that BN subtracts.
            bias = state.pop(f"{conv}.bias")
            state[f"{norm}.running_mean"] = state[f"{norm}.running_mean"] - bias

    def remap_key(key: str) -> str:
        layer = "bkbone" if key.startswith("bkbone.") else key.rpartition(".")[0]
        return layer_names.get(layer, layer) + key.removeprefix(layer)

    return {
        remap_key(key): value
        for key, value in state.items()
        if not key.startswith(_UNUSED_KEY_PREFIXES)
    }


def _iter_reduction_names() -> Iterator[tuple[str, str]]:
    yield "neck.detail", "convHR0"
    for level in ("LR5", "LR4", "HR5", "HR4", "HR3"):
        yield f"neck.trunk.{level}", f"conv{level}"
    for level in ("LR3", "LR2", "LR1", "HR2", "HR1"):
        yield f"neck.structure.{level}", f"conv{level}"


def _iter_aggregation_names() -> Iterator[tuple[str, str]]:
    yield "decode_head.union.first", "union_de.TSA_0"
    for step, name in enumerate(("TSA_1", "TSA_2", "MSA_3", "MSA_4", "MSA_5")):
        yield f"decode_head.union.steps.{step}.aggregate", f"union_de.{name}"


def _iter_standalone_conv_names() -> Iterator[tuple[str, str]]:
    """Yield (the authors' name, this package's name) for each convolution without BN."""
    yield from ((f"{source}.0", f"{target}.project") for target, source in _iter_reduction_names())
    yield from (
        (f"{source}.conv1", f"{target}.gate") for target, source in _iter_aggregation_names()
    )
    yield "linear_t", "decode_head.trunk_seg"
    yield "linear_s", "decode_head.structure_seg"
    yield "linear.3", "decode_head.conv_seg"


def _iter_conv_bn_names() -> Iterator[tuple[str, str, str]]:
    """Yield (this package's block name, the authors' conv name, the authors' BN name)."""

    def get_suffixed_names(target: str, module: str, suffix: str) -> tuple[str, str, str]:
        return target, f"{module}.conv{suffix}", f"{module}.bn{suffix}"

    def get_indexed_names(target: str, module: str, start: int = 0) -> tuple[str, str, str]:
        return target, f"{module}.{start}", f"{module}.{start + 1}"

    for target, source in _iter_reduction_names():
        yield get_indexed_names(f"{target}.block", source, start=1)

    for row in range(4):
        row_suffix = str(row) if row else ""  # T31 is level 3 of row 1; the inputs have no row
        for index, level in enumerate(range(row + 2, 6)):
            fusion = f"decode_head.trunk.rows.{row}.{index}"
            yield get_suffixed_names(
                f"{fusion}.coarse", "trunk", f"_{level - 1}{row_suffix}_{level}"
            )
            yield get_suffixed_names(f"{fusion}.fine", "trunk", f"_{level}{row_suffix}_{level}")
            yield get_suffixed_names(f"{fusion}.merge", "trunk", f"_{level}{row + 1}")

    structure = "decode_head.structure"
    yield from (get_suffixed_names(f"{structure}.filters.{i}", "dcm", f"LR{i}") for i in range(3))
    yield from (get_suffixed_names(f"{structure}.steps.{i}", "struct", str(i)) for i in range(5))
    yield get_suffixed_names(f"{structure}.narrow", "struct", "4_reduce")
    yield get_suffixed_names(f"{structure}.detail_step", "struct", "5")

    for target, source in _iter_aggregation_names():
        for number, block in enumerate(("gated", "residual", "guide", "merge"), 2):
            yield get_suffixed_names(f"{target}.{block}", source, str(number))
    for step in range(5):
        yield get_indexed_names(
            f"decode_head.union.steps.{step}.merge", f"union_de.conv_{step + 1}"
        )
    yield get_indexed_names("decode_head.union.steps.4.narrow", "union_de.conv_4_reduce")
    yield get_indexed_names("decode_head.refine", "linear")
