"""Weight formats: how a matrix is stored, and how it is rounded to fewer bits.

To add a format, implement `WeightFormat`, list it here and in `settings.QUANTIZE_VALUES`, and give it a kernel in the
C++ and Triton back ends. The torch back end needs nothing more, because it dequantizes.
"""

from __future__ import annotations

from utilities.quantization.formats import WeightFormat
from utilities.quantization.int8 import INT8

WEIGHT_FORMATS: dict[str, WeightFormat] = {INT8.name: INT8}


def find_weight_format(name: str | None) -> WeightFormat | None:
    """Return the format that `option.quantize` names, or None if the weights stay in floating point."""
    return None if name is None else WEIGHT_FORMATS[name]
