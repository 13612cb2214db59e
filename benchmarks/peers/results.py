"""Store raw measurements as JSON, so that the tables and the plot can be redrawn without measuring again."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

ENGINE = "djl-llm 16-bit, embedded server"
ENGINE_INT8 = "djl-llm int8, embedded server"
ENGINE_ON_DJL = "djl-llm 16-bit, DJL Serving"
ENGINE_IN_PROCESS = "djl-llm 16-bit, in process"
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
    """The machine's peak rates. A multiply-add counts as two operations, and a type that it lacks has 0."""

    bandwidth: float  # bytes read from memory per second
    fp32: float  # operations per second, as are the rest
    bf16: float = 0
    int16: float = 0
    int8: float = 0
    amx_bf16: float = 0
    amx_int8: float = 0


@dataclass
class Results:
    """Everything that was measured for one model."""

    model: str
    machine: str
    rounds: dict[str, list[Round]] = field(default_factory=dict)  # by workload
    peaks: list[Peaks] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # by contender

    @property
    def name(self) -> str:
        return Path(self.model).name

    def median_of(self, workload: str, function: Callable[..., float], *contenders: str) -> float | None:
        """Return the median of `function(*rates)` over the rounds that all these contenders ran, or None if none."""
        shared = [rates for rates in self.rounds.get(workload, ()) if rates.keys() >= set(contenders)]
        if not shared:
            return None
        return median(function(*(rates[name] for name in contenders)) for rates in shared)

    def rate(self, workload: str, contender: str) -> float | None:
        return self.median_of(workload, float, contender)

    def ratio(self, workload: str, numerator: str, denominator: str) -> float | None:
        """Return the median of the rounds' ratios between two contenders' rates."""
        return self.median_of(workload, operator.truediv, numerator, denominator)

    def save(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def load(cls, file: Path) -> Results:
        saved = json.loads(file.read_text())
        saved["peaks"] = [Peaks(**peaks) for peaks in saved["peaks"]]
        return cls(**saved)
