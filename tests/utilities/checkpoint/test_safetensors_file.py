import struct

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from utilities.checkpoint.safetensors_file import USUAL_TYPES, SafetensorsFile

VALUES = torch.arange(1.0, 7).view(2, 3)
USUAL = {name: VALUES.to(dtype, copy=True) for name, dtype in USUAL_TYPES.items()} | {"scalar": torch.tensor(2.5)}
RARE = {"empty": torch.zeros(0, 4), "flags": VALUES > 2}


def assert_same(file, expected):
    assert sorted(file.names) == sorted(expected)
    for name, tensor in expected.items():
        torch.testing.assert_close(file.read(name), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "as early versions wrote it"])
def test_it_reads_what_the_library_does(tmp_path, padding):
    data = save(USUAL | RARE, metadata={"format": "pt"})
    (length,) = struct.unpack_from("<Q", data)
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", length + padding) + data[8 : 8 + length] + b" " * padding + data[8 + length :])
    assert_same(SafetensorsFile(path), load_file(path))


def test_the_header_is_parsed_once_and_each_read_is_a_tensor_of_its_own(tmp_path, monkeypatch):
    save_file(USUAL, tmp_path / "model.safetensors")
    file = SafetensorsFile(tmp_path / "model.safetensors")
    monkeypatch.delattr("utilities.checkpoint.safetensors_file.safe_open")
    file.read("F32").zero_()
    assert_same(file, USUAL)


def test_a_file_that_is_replaced_is_not_read_by_its_old_header(tmp_path):
    save_file(USUAL, tmp_path / "model.safetensors")
    file = SafetensorsFile(tmp_path / "model.safetensors")
    save_file(USUAL, tmp_path / "model.safetensors", metadata={"a longer": "header"})
    assert_same(file, USUAL)
