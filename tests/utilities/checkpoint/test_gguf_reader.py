import gguf
import numpy as np

from tests.gguf_files.record import HERE
from utilities.checkpoint.gguf.reader import QuickReader

ARRAYS = {"texts": ["", "é 🦊", "a"], "numbers": [-1, 2], "reals": [0.1], "flags": [True, False], "rows": [[1], [2, 3]]}


def contents(reader):
    fields = {key: field.contents() for key, field in reader.fields.items()}
    return fields, [(tensor.name, tensor.data_offset, tensor.n_bytes) for tensor in reader.tensors]


def test_it_reads_what_the_library_does_without_a_part_for_each_number(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "arrays.gguf", "llama")
    for key, values in ARRAYS.items():
        writer.add_array(key, values)
    writer.add_tensor("after", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for file in (tmp_path / "arrays.gguf", HERE / "llama.gguf"):
        assert contents(QuickReader(file)) == contents(gguf.GGUFReader(file))
    assert len(QuickReader(HERE / "llama.gguf").fields["tokenizer.ggml.token_type"].data) == 1
