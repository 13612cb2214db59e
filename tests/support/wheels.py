"""Small flash-attn wheels that the real pip installs."""

import zipfile

from tests.support.tools import SUPPORT
from utilities.kernels.gpu.flash_wheels import fitting_name

WORKING = (SUPPORT / "flash_attn_in_torch.py").read_text()
# Needs no import of its own, so that its probe is quick.
SIGNATURE_ONLY = "def flash_attn_varlen_func(alibi_slopes=None): ...\n"


def build(folder, source=SIGNATURE_ONLY, name=None):
    name = name or fitting_name().replace("<version>", "2.8.3")
    _, version, *tag = name.removesuffix(".whl").split("-")
    info = f"flash_attn-{version}.dist-info"
    files = {
        "flash_attn/__init__.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {version}\nRequires-Dist: absent\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: false\nTag: {'-'.join(tag)}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / name, "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
    return folder / name
