"""Build command lines for Python subprocesses that import what this process imports.

`python -c` and `python -m` search the working directory first. A user's `utilities.py` or `random.py` there would
replace the real module in the subprocess, although it does not in its parent.
"""

from __future__ import annotations

import sys

OUR_PACKAGES = ("utilities", "handlers")

# Our packages are loaded from the parent's own files. The search path alone may find others: it can have grown since
# the parent imported them, and an editable install is searched after all of it.
PREAMBLE = """\
import sys
sys.path[:] = {search_path!r}
from importlib.util import module_from_spec, spec_from_file_location
for name, file in {package_files!r}.items():
    spec = spec_from_file_location(name, file)
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
"""


def python_command(script: str) -> list[str]:
    """Return the equivalent of `python -c script`. Arguments may be appended to it."""
    preamble = PREAMBLE.format(
        search_path=[str(entry) for entry in sys.path],
        package_files={name: sys.modules[name].__file__ for name in OUR_PACKAGES if name in sys.modules},
    )
    return [sys.executable, "-c", preamble + script]


def pip_command() -> list[str]:
    """Return the equivalent of `python -m pip`. Arguments may be appended to it."""
    return python_command("import runpy; runpy.run_module('pip', run_name='__main__', alter_sys=True)")
