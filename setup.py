"""Build the C++ kernels into the package, and add the two files of a DJL model directory to the wheel."""

from __future__ import annotations

import platform
import runpy
import shutil
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
KERNELS = Path("utilities/kernels/cpu")
kernel_build = runpy.run_path(str(ROOT / KERNELS / "build.py"))


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        destination = ROOT if self.editable_mode else Path(self.build_lib)
        if platform.machine() == "x86_64":
            self._build_kernels(destination / KERNELS)
        if not self.editable_mode:
            shipped = destination / "handlers/hosts/shipped"
            shipped.mkdir(exist_ok=True)
            for name in ("model.py", "serving.properties"):
                shutil.copy(ROOT / name, shipped)

    def _build_kernels(self, folder: Path) -> None:
        for stale in folder.glob("kernels-*.so"):
            stale.unlink()
        try:
            for instruction_set in kernel_build["INSTRUCTION_SETS"]:
                kernel_build["build_library"](instruction_set, folder)
        except kernel_build["BuildError"] as error:
            self.warn(f"Installing without the C++ kernels, because {error}")


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """The kernels are loaded through ctypes, so they depend on the platform but not on Python or torch."""
        return "py3", "none", super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_py": BuildWithKernels, "bdist_wheel": AnyPythonWheel})
