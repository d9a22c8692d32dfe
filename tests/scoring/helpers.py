import base64
import io
import json
import re

import numpy as np
from PIL import Image

from fineseg.cli import main


def run_score_cli(*arguments):
    main(["score", *map(str, arguments)])


def save_images(directory, arrays):
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        Image.fromarray(array).save(directory / f"{name}.png")
    return directory


def parse_report_data(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def decode_data_url(url, mode="RGB"):
    content = base64.b64decode(url.partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)).convert(mode))
