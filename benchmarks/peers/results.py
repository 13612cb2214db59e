"""One model's raw figures. They are kept as JSON, so that the table and the plot can be redrawn from them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

OURS = "djl-llm 16-bit, embedded server"
OURS_INT8 = "djl-llm int8, embedded server"
OURS_ON_DJL = "djl-llm 16-bit, DJL Serving"
OURS_IN_PROCESS = "djl-llm 16-bit, in process"
LLAMA_F16 = "llama.cpp f16"
LLAMA_Q8 = "llama.cpp q8_0"
OPENVINO = "OpenVINO GenAI f16"
TRANSFORMERS = "transformers fp32"
STOCK_HANDLER = "DJL's stock handler fp32"
ROOFLINE = "roofline, 16-bit"
ROOFLINE_INT8 = "roofline, int8"

Round = dict[str, float]  # tokens per second, by contender


@dataclass(frozen=True)
class Peaks:
    """Per second: bytes read from memory, then operations, of which a multiply-add is two."""

    bandwidth: float
    fp32: float
    int16: float


@dataclass
class Results:
    model: str
    machine: str
    rounds: dict[str, list[Round]] = field(default_factory=dict)  # by workload
    peaks: list[Peaks] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # by contender

    @property
    def name(self) -> str:
        return Path(self.model).name

    def median_of(self, workload: str, figure: Callable[..., float], *contenders: str) -> float | None:
        """`figure` of these contenders' rates, over the rounds in which they all ran."""
        shared = [rates for rates in self.rounds.get(workload, ()) if rates.keys() >= set(contenders)]
        return median(figure(*(rates[name] for name in contenders)) for rates in shared) if shared else None

    def rate(self, workload: str, contender: str) -> float | None:
        return self.median_of(workload, float, contender)

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def load(cls, file: Path) -> Results:
        saved = json.loads(file.read_text())
        return cls(**saved | {"peaks": [Peaks(**each) for each in saved["peaks"]]})
