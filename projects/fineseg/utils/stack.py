"""Checking and importing the OpenMMLab stack, either upstream or the OneDL fork."""

import io
import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib import import_module, metadata
from importlib.util import find_spec

from fineseg.errors import UserError

PROJECTS = ("udun", "mpdnet")
FIRST_PARTY_PACKAGES = ("fineseg", *PROJECTS)
KNOWN_PACKAGES = {*FIRST_PARTY_PACKAGES, "torch", "mmcv", "mmengine", "mmseg", "mmpretrain", "timm"}
_UPSTREAM_NAMES = ("mmsegmentation", "mmengine", "mmengine-lite", "mmcv", "mmcv-lite", "mmpretrain")
_FORK_NAMES = ("onedl-mmsegmentation", "onedl-mmengine", "onedl-mmcv", "onedl-mmpretrain")
_IRRELEVANT_WARNINGS = (
    "Fail to import ``MultiScaleDeformableAttention``",
    "The draw is False",
    "``build_loss`` would be deprecated",
    "``build_pixel_sampler`` would be deprecated",
    "<class 'mmengine.registry.default_scope.DefaultScope'> instance named",
    "Default ``avg_non_ignore`` is False",
    "For binary segmentation, we suggest",
    "Setting OMP_NUM_THREADS",
    "Setting MKL_NUM_THREADS",
    "When align_corners=True, the output would more aligned",
    "Failed to add <class",
    "`torch.jit.",
    "This DataLoader will create",
    "`broadcast_buffers`",
    "Multi-processing start method `fork` is different",
)


def get_installed_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each installed distribution in `names`."""
    return {
        name: distribution.version
        for name in names
        for distribution in metadata.distributions(name=name)
    }


def get_stack_versions() -> dict[str, str]:
    return get_installed_versions(("torch", "timm", *_UPSTREAM_NAMES, *_FORK_NAMES))


def check_stack() -> None:
    upstream, fork = get_installed_versions(_UPSTREAM_NAMES), get_installed_versions(_FORK_NAMES)
    if upstream and fork:
        raise UserError(
            f"Two conflicting OpenMMLab stacks are installed: {', '.join(upstream)} and "
            f"{', '.join(fork)}. Run `pip uninstall {' '.join([*upstream, *fork])}`, then install "
            'one of them again (for OneDL: `pip install ".[stack]"` in the fineseg checkout).'
        )
    if missing := [name for name in ("torch", "mmengine", "mmcv", "mmseg") if not find_spec(name)]:
        raise UserError(
            f"This requires {', '.join(missing)}, which the base install does not include. "
            'Run `pip install ".[stack]"` in the fineseg checkout.'
        )


def import_stack(user_modules: Iterable[str] = ()) -> None:
    """Import mmseg quietly, and register the components of fineseg and of `user_modules`."""
    check_stack()
    _import_opencv()
    for message in _IRRELEVANT_WARNINGS:
        warnings.filterwarnings("ignore", message)
    with redirect_stdout(io.StringIO()):  # the fork prints that its cloud client is missing
        import_module("mmseg.datasets")
    for project in PROJECTS:
        import_module(project)
    import_module("mmengine.registry").init_default_scope("mmseg")
    import_user_modules(user_modules)


def _import_opencv() -> None:
    """Import cv2. The stack requires its GUI build, whose libraries a minimal container lacks."""
    try:
        import_module("cv2")
    except ImportError as error:
        raise UserError(
            f"OpenCV cannot be imported: {error}. On Debian or Ubuntu, run `apt-get install libgl1 "
            "libglib2.0-0`. Without root, run `pip uninstall opencv-python` and then `pip install "
            "--force-reinstall --no-deps opencv-python-headless`."
        ) from error


def import_user_modules(names: Iterable[str]) -> None:
    for name in names:
        allow_local_imports()
        try:
            import_module(name)
        except ImportError as error:
            raise UserError(
                f"Cannot import {name}: {error}. Pass the name of a module that is in the current "
                "directory or on PYTHONPATH, without `.py`."
            ) from error


def allow_local_imports() -> None:
    """Add the current directory to `sys.path`, as `python -m` does."""
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
