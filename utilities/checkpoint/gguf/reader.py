"""The gguf library's reader, made quick at long arrays.

The library makes several numpy arrays for each element, so a vocabulary and its merges take it 3 to 20 seconds.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

ARRAY_HEADER = struct.Struct("<IQ")  # the elements' type, and their number
STRING_HEADER = struct.Struct("<Q")  # the number of bytes


class QuickReader(GGUFReader):
    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """Return a value's size in the file, its parts, the indices of those that hold data, and its types."""
        if raw_type != GGUFValueType.ARRAY or self.byte_order == "S":
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        element, count = ARRAY_HEADER.unpack_from(data, orig_offs)
        end = orig_offs + ARRAY_HEADER.size
        parts: list[Any] = []
        if element == GGUFValueType.STRING:
            for _ in range(count):
                start = end + STRING_HEADER.size
                end = start + STRING_HEADER.unpack_from(data, end)[0]
                parts.append(data[start:end])
        elif element in self.gguf_scalar_to_np:
            parts.append(np.frombuffer(data, self.gguf_scalar_to_np[element], count, offset=end))
            end += parts[0].nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        return end - orig_offs, parts, list(range(len(parts))), [GGUFValueType.ARRAY, GGUFValueType(element)]
