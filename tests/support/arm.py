"""The Arm builds of the C++ kernels, cross-compiled, and run under qemu on this process's own memory.

Only the kernels are emulated. With Python and torch emulated too, the same tests would take many times as long.
"""

import ctypes
import os
import struct
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from tests.support.tools import SUPPORT, require
from utilities.kernels.cpu.abi import FUNCTIONS
from utilities.kernels.cpu.library import Library, library_file, load_library, usable_instruction_sets

COMPILER = "aarch64-linux-gnu-g++"
PROCESSORS = {"NEON": "cortex-a72", "NEON-DOTPROD": "neoverse-n1", "NEON-BF16": "max,sve=off"}  # as Graviton 1, 2 and 3
INSTRUCTION_SETS = list(dict.fromkeys([*usable_instruction_sets(), *PROCESSORS]))  # all that can be tested here
MAX_ARGUMENTS = 5
PAGE_BYTES = 4096
ROOM_TO_GROW = 1 << 34


@contextmanager
def open_library(instruction_set, folder):
    """Yield the kernels for one of `INSTRUCTION_SETS`, emulated unless this processor runs them."""
    if instruction_set in usable_instruction_sets():
        yield load_library(instruction_set)
        return
    require(COMPILER, "qemu-aarch64")
    with mock.patch.dict(os.environ, CXX=COMPILER):
        library = library_file(instruction_set)
    subprocess.run([COMPILER, "-O1", "-rdynamic", SUPPORT / "arm_host.cpp", "-o", folder / "host"], check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", PROCESSORS[instruction_set], folder / "host"]
    command += [library, *FUNCTIONS]
    environment = {**os.environ, "OMP_THREAD_LIMIT": "1"}  # the host fetches pages for one thread at a time
    for _ in range(20):  # each start has other addresses
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
            serve_pages(host)
            if is_clear_of_our_memory(host.pid):
                functions = {name: partial(call, host, number) for number, name in enumerate(FUNCTIONS)}
                yield Library(instruction_set, **functions)
                return
    raise RuntimeError("qemu's addresses collide with ours. Is address space randomization off?")


def is_clear_of_our_memory(pid):
    def starts(process):
        lines = Path(f"/proc/{process}/maps").read_text().splitlines()
        return np.array(
            [int(line.partition("-")[0], 16) for line in lines if "[stack" not in line and "[v" not in line]
        )

    return np.abs(starts(pid)[:, None] - starts("self")).min() > ROOM_TO_GROW


def call(host, function_number, *arguments):
    """Run one of the library's functions in the host. Each argument is an integer, or is passed by its address."""
    words = [each if isinstance(each, int) else ctypes.addressof(each) for each in arguments]
    host.stdin.write(struct.pack(f"{1 + MAX_ARGUMENTS}Q", function_number, *words, *[0] * (MAX_ARGUMENTS - len(words))))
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
