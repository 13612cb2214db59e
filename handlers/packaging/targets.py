"""Where things go in each kind of package, and what its image lacks."""

from __future__ import annotations

from dataclasses import dataclass, field

IMAGE_PYTHON = "3.12"
JUMPSTART_LOADER = '''"""DJL 0.34 takes an entry point only from the top folder. Ours is code/inference.py."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "code"))

from inference import *
'''
TOOLKIT_ENTRY = '''"""The hooks that SageMaker's Hugging Face toolkit looks for."""

from handlers.hosts.sagemaker import input_fn, model_fn, output_fn, predict_fn

__all__ = ["input_fn", "model_fn", "output_fn", "predict_fn"]
'''


@dataclass(frozen=True)
class Target:
    """Folders are prefixes, so the top is ""."""

    checkpoint: str
    code: str
    entry_points: dict[str, str | None]  # each file's source, or None for that of the shipped model.py
    options: dict[str, str] = field(default_factory=dict)
    runs_djl: bool = True
    lacks: tuple[str, ...] = ()  # LMI's images have all that we import under DJL


TARGETS = {
    # With config.json out of DJL's sight, its adapter API also works on a host that has no GPU.
    "djl": Target("checkpoint/", "", {"model.py": None}, {"checkpoint": "checkpoint", "enable_lora": "true"}),
    "jumpstart": Target("", "code/", {"model.py": JUMPSTART_LOADER, "code/inference.py": None}),
    "sagemaker-hf": Target(
        "",
        "code/",
        {"code/inference.py": TOOLKIT_ENTRY},
        runs_djl=False,
        lacks=("javaproperties", "llguidance>=1.3", "prometheus-client", "pydantic>=2.8"),
    ),
}
