"""abi.py against abi.h, as the C++ compiler sees it."""

import ctypes
import re
import subprocess

from utilities.kernels.batch import NO_STATE, PAGE_TOKENS, ROPE_AXES
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.build import SOURCES
from utilities.kernels.interface import MAX_KEY_DIM, MAX_TAPS, SWIGLU_LIMIT
from utilities.kernels.sampling import EDIT_STAGES, Filters, Result, Status
from utilities.quantization.formats import MAX_BLOCK_SIZE


def claims():
    """Yield, as C++ conditions, all that the Python side assumes."""
    yield f"kPanelWidth == {abi.PANEL_WIDTH} && kPageTokens == {PAGE_TOKENS}"
    yield f"kMaxBlockDepth == {MAX_BLOCK_SIZE} && kRopeAxes == {ROPE_AXES}"
    yield f"kMaxTaps == {MAX_TAPS} && kMaxKeyDim == {MAX_KEY_DIM} && kNoState == {NO_STATE}"
    kinds = [re.sub("(?<=.)([A-Z])", r"_\1", kind.__name__).lower() for kind in abi.KINDS]
    for enum, members in {
        "Element": abi.ELEMENTS,
        "Activation": abi.ACTIVATIONS,
        "Kind": kinds,
        "GgmlType": abi.GGML_TYPES,
        "Codebook": abi.CODEBOOK_NAMES,
    }.items():
        for number, member in enumerate(members):
            yield f"Index({enum}::{member}) == {number}"
    yield f"kSwigluLimit == {SWIGLU_LIMIT}"
    yield f"kEditStages == {EDIT_STAGES}"
    for status in Status:
        yield f"Index(SamplingStatus::{status.name.lower()}) == {status.value}"
    for name, fields in {
        "Filters": Filters._fields,
        "SamplingResult": [column.name.lower() for column in Result],
    }.items():
        yield f"sizeof({name}) == {4 * len(fields)}"
        yield from (f"offsetof({name}, {field}) == {4 * number}" for number, field in enumerate(fields))
    for name, structure in vars(abi).items():
        if isinstance(structure, type) and issubclass(structure, ctypes.Structure):
            yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
            for field, kind in structure._fields_:
                yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
                yield f"sizeof({name}::{field}) == {ctypes.sizeof(kind)}"


def test_python_and_cpp_agree_on_every_structure(cpp):
    lines = ["#include <cstddef>", '#include "abi.h"', *(f'static_assert({claim}, "{claim}");' for claim in claims())]
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{SOURCES}", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
