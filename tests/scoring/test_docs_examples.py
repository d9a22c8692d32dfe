"""The examples in docs/metrics.md run."""

import re
import shutil
from pathlib import Path

import numpy as np

from fineseg.evaluation import DISMetric
from fineseg.scoring import score_methods

PAGE = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text("utf-8")


def test_metrics_page_examples_run(root_dir, monkeypatch, capsys):
    monkeypatch.chdir(root_dir)
    for destination in ("pred", "predictions/ISNet/DIS-VD"):
        shutil.copytree("preds/best/TE2", destination)
    for destination in ("gt", "DIS5K/DIS-VD/gt"):
        shutil.copytree("targets/TE2/gt", destination)
    ids = np.eye(8, dtype=np.uint8)
    variables = {"prediction": 255 * ids, "truth": ids, "predicted_ids": ids, "true_ids": ids}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(example, variables)
    assert variables["total"].mean()["IoU"] == 1
    assert "{Overall}" in capsys.readouterr().out
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert variables["val_evaluator"].pop("type") == "DISMetric"
    assert "Dice" in DISMetric(**variables["val_evaluator"]).metric_names

    Path("papers.csv").write_text(re.search(r"```csv\n(.*?)```", PAGE, re.S)[1])
    published = score_methods("predictions", "DIS5K", published="papers.csv").published
    assert [row.mean["HCE"] for row in published] == [1116, 1097]
