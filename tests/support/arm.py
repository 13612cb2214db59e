"""The Arm builds of the C++ kernels, cross-compiled, and run under qemu on this process's own memory.

Only the kernels are emulated. With Python and torch emulated too, the same tests would take many times as long.
"""

import ctypes
import os
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from tests.support.tools import SUPPORT, require
from utilities.kernels.cpu.library import Library, library_file, load_library

COMPILER = "aarch64-linux-gnu-g++"
PROCESSORS = {"NEON": "cortex-a72", "NEON-DOTPROD": "neoverse-n1"}  # Graviton 1 and Graviton 2
PAGE_BYTES = 4096
ROOM_TO_GROW = 1 << 34


@contextmanager
def emulated_library(instruction_set, folder):
    require(COMPILER, "qemu-aarch64")
    with mock.patch.dict(os.environ, CXX=COMPILER):
        library = library_file(instruction_set)
    subprocess.run([COMPILER, "-O1", "-rdynamic", SUPPORT / "arm_host.cpp", "-o", folder / "host"], check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[instruction_set], folder / "host"]
    for _ in range(20):  # each start has other addresses
        with subprocess.Popen([*command, library], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
            serve_pages(host)
            if is_clear_of_our_memory(host.pid):
                yield Library(
                    instruction_set, lambda *arguments: run_step(host, *arguments), load_library().sample_rows
                )
                return
    raise RuntimeError("qemu's addresses collide with ours. Is address space randomization off?")


def is_clear_of_our_memory(pid):
    def starts(process):
        lines = Path(f"/proc/{process}/maps").read_text().splitlines()
        return np.array(
            [int(line.partition("-")[0], 16) for line in lines if "[stack" not in line and "[v" not in line]
        )

    return np.abs(starts(pid)[:, None] - starts("self")).min() > ROOM_TO_GROW


def run_step(host, instructions, count, batch, threads):
    host.stdin.write(struct.pack("3Q", ctypes.addressof(instructions), count, ctypes.addressof(batch)))
    host.stdin.flush()
    serve_pages(host)


def serve_pages(host):
    """Send each page that the host asks for, and then take over the bytes that it changed."""
    sent = {}
    while address := struct.unpack("Q", host.stdout.read(8))[0]:
        sent[address] = ctypes.string_at(address, PAGE_BYTES)
        host.stdin.write(sent[address])
        host.stdin.flush()
    for address, before in sent.items():
        if (after := host.stdout.read(PAGE_BYTES)) != before:
            page = np.ctypeslib.as_array((ctypes.c_uint8 * PAGE_BYTES).from_address(address))
            old, new = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
            page[old != new] = new[old != new]
