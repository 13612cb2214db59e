"""Describe each kind of package: where its files go, and which of our dependencies its image lacks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

IMAGE_PYTHON = "3.12"
TRACING_REQUIREMENTS = ("opentelemetry-exporter-otlp-proto-http>=1.26", "opentelemetry-sdk>=1.26")  # the extra's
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
    """The layout of one kind of package. A prefix is a folder with its trailing slash, or "" for the top."""

    checkpoint_prefix: str
    code_prefix: str
    entry_points: dict[str, str | None]  # each file's source code, or None for a copy of the shipped model.py
    options: dict[str, str] = field(default_factory=dict)  # defaults for the package's serving.properties
    runs_djl: bool = True
    python_version: str = IMAGE_PYTHON
    # These are bundled as wheels. LMI's images need none, because vLLM requires all else that we import under DJL:
    # einops, llguidance, Pillow, prometheus-client, psutil and pydantic.
    missing_requirements: tuple[str, ...] = ()
    # DJL looks in a folder of this name. Without one, its offline mode installs no requirement's dependencies.
    wheels_folder: str = "requirements"

    def with_adapter_api(self) -> Target:
        """Return this layout with DJL's adapter API turned on, and the checkpoint in a folder of its own.

        With `enable_lora`, DJL puts a model whose config.json it can see on GPU 0, even on a host that has no GPU.
        """
        options = self.options | {"checkpoint": "checkpoint", "enable_lora": "true"}
        return replace(self, checkpoint_prefix="checkpoint/", options=options)

    def with_tracing(self) -> Target:
        """Return this layout with OpenTelemetry among its wheels."""
        return replace(self, missing_requirements=(*self.missing_requirements, *TRACING_REQUIREMENTS))


DJL = Target(checkpoint_prefix="", code_prefix="", entry_points={"model.py": None}).with_adapter_api()

TARGETS = {
    "djl": DJL,
    # DJL's cpu-full image has torch, numpy and pydantic.
    "djl-cpu": replace(
        DJL,
        # DJL then installs the wheels under /tmp, which any user can write to, even in a read-only container.
        options=DJL.options | {"enable_venv": "true"},
        python_version="3.11",
        missing_requirements=(
            "einops",
            "llguidance>=1.3",
            "pillow>=10.1",
            "prometheus-client",
            "psutil",
            "transformers>=4.57",
        ),
    ),
    "jumpstart": Target(
        checkpoint_prefix="",
        code_prefix="code/",
        entry_points={"model.py": JUMPSTART_LOADER, "code/inference.py": None},
    ),
    "sagemaker-hf": Target(
        checkpoint_prefix="",
        code_prefix="code/",
        entry_points={"code/inference.py": TOOLKIT_ENTRY},
        runs_djl=False,
        missing_requirements=("einops", "javaproperties", "llguidance>=1.3", "prometheus-client", "pydantic>=2.8"),
        wheels_folder="wheels",
    ),
}
