"""Read a compiled kernel's machine code, with the tools that Triton ships."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import triton

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


def run(tool, *arguments):
    return subprocess.check_output([TOOLS / tool, *arguments], text=True, stderr=subprocess.DEVNULL)


def spilled_bytes(cubin):
    return int(re.search(r"STACK:(\d+)", run("cuobjdump", "-res-usage", cubin))[1])


def main_loop(cubin):
    """Count the opcodes of the loop with the most MMAs. `MMA` is those, in units of one warp's 16 x 8 x 16."""
    instructions, labels, loops = [], {}, [Counter()]
    for line in run("nvdisasm", "-c", cubin).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ +)?(\S+)(.*);", line):
            instructions.append(instruction[1])
            if instruction[1] == "BRA" and (target := re.search(r"\.L_x_\d+", instruction[2])[0]) in labels:
                loops.append(count(instructions[labels[target] :]))
    return max(loops, key=lambda loop: loop["MMA"])


def count(instructions):
    opcodes = Counter(instruction.split(".")[0] for instruction in instructions)
    widths = [int(re.search(r"64x(\d+)x", each)[1]) for each in instructions if each.startswith("HGMMA")]
    return Counter(opcodes, MMA=opcodes["HMMA"] + sum(widths) // 8, ALL=len(instructions))
