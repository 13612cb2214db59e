"""Where things go in each kind of package, and what its image lacks."""

from __future__ import annotations

from dataclasses import dataclass, field

IMAGE_PYTHON = "3.12"
JUMPSTART_ENTRY = '''"""DJL's entry point. Our code is beside it, but DJL puts only the top folder on the path."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from handlers.hosts.djl import handle, register_adapter, unregister_adapter, update_adapter

__all__ = ["handle", "register_adapter", "unregister_adapter", "update_adapter"]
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
    entry_point: str
    entry_source: str | None  # None for the shipped model.py
    options: dict[str, str] = field(default_factory=dict)
    runs_djl: bool = True
    lacks: tuple[str, ...] = ()  # LMI's images have all that we import under DJL


TARGETS = {
    # With config.json out of DJL's sight, its adapter API also works on a host that has no GPU.
    "djl": Target("checkpoint/", "", "model.py", None, {"checkpoint": "checkpoint", "enable_lora": "true"}),
    "jumpstart": Target("", "code/", "code/inference.py", JUMPSTART_ENTRY, {"entryPoint": "code/inference.py"}),
    "sagemaker-hf": Target(
        "",
        "code/",
        "code/inference.py",
        TOOLKIT_ENTRY,
        runs_djl=False,
        lacks=("javaproperties", "llguidance>=1.3", "pydantic>=2.8"),
    ),
}
