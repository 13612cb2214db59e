"""Build the C++ kernels into the package, and add the two files of a DJL model directory to the wheel."""

from __future__ import annotations

import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
KERNELS = Path("utilities/kernels/cpu")
kernel_build = runpy.run_path(str(ROOT / KERNELS / "build.py"))


class BuildWithKernels(build_py):
    """Compiles the kernels for every instruction set, and ships model.py and serving.properties."""

    def run(self) -> None:
        super().run()
        destination = ROOT if self.editable_mode else Path(self.build_lib)
        self._build_kernels(destination / KERNELS)
        if not self.editable_mode:
            shipped = destination / "handlers/hosts/shipped"
            shipped.mkdir(exist_ok=True)
            for name in ("model.py", "serving.properties"):
                shutil.copy(ROOT / name, shipped)

    def _build_kernels(self, folder: Path) -> None:
        for stale in folder.glob("kernels-*.so"):
            stale.unlink()
        instruction_sets = kernel_build["buildable_instruction_sets"]()
        build_library = partial(kernel_build["build_library"], folder=folder)
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(build_library, instruction_sets))
        except kernel_build["BuildError"] as error:
            self.warn(f"Installing without some or all of the C++ kernels, because {error}")


class NativeDistribution(Distribution):
    """Marks the wheel as specific to a platform."""

    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """Tag the wheel for any Python 3, since ctypes loads the kernels and they use no Python or torch headers."""
        return "py3", "none", super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_py": BuildWithKernels, "bdist_wheel": AnyPythonWheel})
