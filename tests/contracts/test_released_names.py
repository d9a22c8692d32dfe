"""Released Python names, registered types and command-line options. Additions are allowed."""

import argparse
import inspect
import pickle
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import mmengine.registry
import mmseg.registry
import numpy as np
import pytest

from contracts.helpers import assert_includes_snapshot, write_samples
from toys import ROOT, run_cli

PACKAGES = ("fineseg", "udun", "mpdnet")
STORED_DIRECTORY = ROOT / "tests" / "stored" / "format_2"
ONNX_MODEL = STORED_DIRECTORY / "udun.onnx"
IMAGE = "data/images/00.bmp"

# "module:name": the keyword arguments that the manual names, itself or as a command's options.
DOCUMENTED_CALLABLES = {
    "fineseg:base": "",
    "fineseg:load": "device engine threads own_scale imports value_range parallel expected_photos",
    "fineseg.errors:UserError": "",
    "fineseg.inference.batch:predict_files": (
        "output_dir save background device imports own_scale threshold crop format value_range "
        "engine threads overwrite"
    ),
    "fineseg.inference.export:export": "size overwrite int8",
    "fineseg.metrics:Accumulator": "",
    "fineseg.metrics:Truth": "",
    "fineseg.metrics:count_confusion": "classes",
    "fineseg.metrics:find_corrections": "",
    "fineseg.metrics:score_pair": "threshold extra",
    "fineseg.scoring:as_csv": "",
    "fineseg.scoring:as_json": "",
    "fineseg.scoring:as_latex": "",
    "fineseg.scoring:as_markdown": "",
    "fineseg.scoring:as_text": "",
    "fineseg.scoring:score_folder": "classes ignore threshold metrics resize skip_missing workers",
    "fineseg.scoring:score_methods": (
        "methods sets pools baseline published photos value_range classes ignore threshold metrics "
        "resize skip_missing workers"
    ),
    "fineseg.scoring:write_figure": "",
    "fineseg.scoring:write_report": "",
    "udun:GatedAggregation": "",
}


def import_name(path):
    module, name = path.split(":")
    return getattr(import_module(module), name)


def assert_has_attributes(instance, names):
    attrgetter(*names.split())(instance)


@pytest.mark.parametrize("path", DOCUMENTED_CALLABLES)
def test_documented_callable_accepts_its_keywords(path):
    keywords = DOCUMENTED_CALLABLES[path].split()
    inspect.signature(import_name(path)).bind_partial(**dict.fromkeys(keywords))


def test_predictor_prediction_and_region_keep_their_members():
    write_samples("data", [0])
    model = import_name("fineseg:load")(ONNX_MODEL, engine="onnxruntime")
    assert_has_attributes(model, "description.classes engine.summary engine.in_flight")
    assert model.cutout(IMAGE, background="white", crop=True, threshold=0.01).shape[2] == 3
    assert model.regions(IMAGE, threshold=0.01)
    with pytest.raises(import_name("fineseg.errors:UserError")):
        model(None)

    prediction = model.predict(IMAGE)
    np.testing.assert_array_equal(prediction.map, model(IMAGE))
    assert prediction.mask(threshold=0.01).shape == (72, 96)
    assert prediction.overlay().shape == (72, 96, 3)
    np.testing.assert_array_equal(
        prediction.cutout("white", True, 0.01),
        prediction.cutout(background="white", crop=True, threshold=0.01),
    )
    region = prediction.regions(threshold=0.01)[0]
    assert_has_attributes(region, "class_id name area confidence box outline holes pixels")


def test_predict_files_result_keeps_its_attributes():
    write_samples("data", [0])
    predict_files = import_name("fineseg.inference.batch:predict_files")
    result = predict_files(ONNX_MODEL, [IMAGE], "results", save=["mask"], engine="onnxruntime")
    assert_has_attributes(result, "written skipped notes problems")
    assert Path("results/00.png").is_file()


def test_metric_results_keep_their_members():
    from fineseg.metrics import Accumulator, Truth, count_confusion, score_pair
    from fineseg.scoring import score_folder

    target = np.tri(16, dtype=np.uint8)
    scores = score_pair(255 * target, Truth(255 * target))
    assert scores["wF"] == pytest.approx(1)
    assert_has_attributes(scores, "hce_parts curves.F")
    accumulator = Accumulator()
    accumulator.add(scores)
    accumulator.merge(pickle.loads(pickle.dumps(accumulator)))
    assert accumulator.mean()["maxF"] == pytest.approx(1)
    assert "mIoU" in count_confusion(target, target, classes=2).mean()
    write_samples("data", range(2))
    assert score_folder("data/masks", "data/masks").mean["IoU"] == 1


def test_gated_aggregation_keeps_its_forward_arguments():
    forward = import_name("udun:GatedAggregation").forward
    assert list(inspect.signature(forward).parameters) == ["self", "guide", "structure"]


def is_defined_here(definition):
    return definition.__module__.partition(".")[0] in PACKAGES


def get_argument_names(registered):
    """Return the constructor's arguments, with those that `**kwargs` passes to our base classes."""
    functions = [registered]
    if inspect.isclass(registered):
        bases = filter(is_defined_here, registered.__mro__)
        functions = [base.__init__ for base in bases if "__init__" in vars(base)]
    names = set()
    for function in functions:
        specification = inspect.getfullargspec(function)
        names.update(specification.args, specification.kwonlyargs)
        if not specification.varkw:
            break
    return sorted(names - {"self"})


def test_registered_types_keep_their_names_and_arguments():
    for module in ("fineseg.parts", "udun", "mpdnet"):
        import_module(module)
    arguments_by_type = {
        f"{registry.scope}.{registry_name}.{name}": get_argument_names(registered)
        for module in (mmengine.registry, mmseg.registry)
        for registry_name, registry in vars(module).items()
        if isinstance(registry, mmengine.Registry)
        for name, registered in registry.module_dict.items()
        if is_defined_here(registered)
    }
    assert_includes_snapshot("registered_types", arguments_by_type)


def get_options(parser):
    """Return the option strings, and each allowed value as `--option=value`."""
    options = []
    for action in parser._actions:
        for option in action.option_strings:
            options += [option, *(f"{option}={choice}" for choice in action.choices or ())]
    return sorted(options)


def test_commands_keep_their_options(monkeypatch):
    parsers = []

    def record_parser(parser, *args, **kwargs):
        parsers.append(parser)
        raise SystemExit

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", record_parser)
    with pytest.raises(SystemExit):
        run_cli("--help")
    (parser,) = parsers
    (commands,) = (action.choices for action in parser._actions if action.nargs == argparse.PARSER)
    options = {name: get_options(command) for name, command in commands.items()}
    assert_includes_snapshot("command_options", {"fineseg": get_options(parser), **options})
