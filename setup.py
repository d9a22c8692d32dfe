from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

FOR_MIM = ("model-index.yml", "tools/train.py", "tools/test.py")


class BuildForMim(build_py):
    """mim looks for these inside the installed package, laid out as in the checkout."""

    def run(self) -> None:
        super().run()
        for name in FOR_MIM:
            target = Path(self.build_lib, "fineseg", name)
            self.mkpath(str(target.parent))
            self.copy_file(name, str(target))


# setup.cfg can search for packages or list them, and `configs/` lies outside the source root.
setup(packages=[*find_packages("projects"), "fineseg.configs"], cmdclass={"build_py": BuildForMim})
