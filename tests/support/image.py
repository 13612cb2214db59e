"""Make an environment that holds only some distributions of this one, with their dependencies.

Usage: FOLDER NAME... A name that ends in ! comes without its dependencies.
"""

import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

folder, waiting, done = Path(sys.argv[1]), [(name, "") for name in sys.argv[2:]], set()
venv.create(folder, symlinks=True)
# Outside the environment's prefix, where its pip will not touch them.
linked = folder.with_name(f"{folder.name}-packages")
linked.mkdir()
(next(folder.glob("lib/*/site-packages")) / "image.pth").write_text(str(linked))
while waiting:
    done.add(entry := waiting.pop())
    name, extra = entry
    distribution = metadata.distribution(name.removesuffix("!"))
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (linked / top).exists():
            (linked / top).symlink_to(distribution.locate_file(top))
    for needed in map(Requirement, [] if name.endswith("!") else distribution.requires or []):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            waiting += {(needed.name, its_extra) for its_extra in ("", *needed.extras)} - done
