"""Downloading and caching weights that are specified by URL."""

import hashlib
import shutil
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

from fineseg.errors import UserError
from fineseg.io.files import StrPath, atomic_path, get_cache_dir

TIMEOUT_SECONDS = 60  # per socket operation, not for the whole download


def is_url(source: StrPath) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def resolve_local_path(source: StrPath) -> Path:
    """Return the local path of `source`. A URL is downloaded, unless it is already cached."""
    if not is_url(source):
        return Path(source).expanduser()
    url = str(source)
    try:
        # Keep only the suffix, which selects the reader: a URL may not be a valid file name.
        is_safetensors = PurePosixPath(urlsplit(url).path).suffix == ".safetensors"
        name = hashlib.sha256(url.encode()).hexdigest()[:32]
        suffix = ".safetensors" if is_safetensors else ".pth"
        path = get_cache_dir() / "downloads" / f"{name}{suffix}"
        if not path.is_file():
            _download_file(url, path)
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(
            f"Cannot download {url}: {error}. Check the URL, or pass a local file."
        ) from error
    return path


def _download_file(url: str, path: Path) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, atomic_path(path) as temporary_path:
        with temporary_path.open("wb") as file:
            shutil.copyfileobj(response, file)
        if missing_bytes := response.length:  # chunked reads do not detect truncation
            raise HTTPException(f"the response ended {missing_bytes} bytes early")
