"""Arguments of the scoring functions that only the Python API can pass."""

import numpy as np
import pytest

from fineseg import scoring
from fineseg.errors import UserError
from fineseg.io.image import write_png


@pytest.fixture
def directories(tmp_path):
    for name in ("pred", "gt"):
        write_png(tmp_path / name / "a.png", np.tri(8, dtype=np.uint8) + np.eye(8, dtype=np.uint8))
    return tmp_path / "pred", tmp_path / "gt"


def test_classes_may_be_a_comma_separated_string(directories):
    result = scoring.score_folder(*directories, classes="sky,road,car")
    assert result.classes == ("sky", "road", "car")


@pytest.mark.parametrize("function_name", ["write_figure", "write_report"])
def test_output_never_replaces_a_scored_file(directories, function_name):
    results = scoring.score_methods(*directories, classes="sky,road,car")
    for directory in directories:
        with pytest.raises(UserError, match="is an input"):
            getattr(scoring, function_name)(directory / "a.png", results)
