import csv
import json
import os
import shutil
import subprocess

import psutil
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from handlers.dataset_map.texts import read_texts
from tests.support import hosts
from tests.support.checkpoints import write_llama
from tests.support.tools import ROOT, djl_llm
from utilities.errors import LoadError

TEXTS = ["le café, noir; chaud", 'she said "hi"', "007"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def stored(out):
    parts = [load_file(out / name) for name in json.loads((out / "map.json").read_text())["parts"]]
    assert torch.cat([part["rows"] for part in parts]).tolist() == list(range(sum(len(part["rows"]) for part in parts)))
    return torch.cat([part["hidden_states"] for part in parts])


@torch.no_grad()
def assert_matches_a_loop(states, folder, texts, pool, layers=(-1,), **limit):
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text, pooled in zip(texts, states, strict=True):
        hidden = model(torch.tensor([tokenizer.encode(text, **limit)]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(
            pooled, torch.stack([pool(hidden[layer][0]) for layer in layers]), atol=1e-4, rtol=1e-4
        )


def test_it_resumes_after_a_kill_and_refuses_another_job(tmp_path, llama, caplog):
    texts, data, out = (
        [f"my garden {'x' * (row % 50)}" for row in range(3000)],
        tmp_path / "texts.txt",
        tmp_path / "out",
    )
    data.write_text("\n".join(texts))
    arguments = ["map", llama, data, out, "--layers=0,-1", "--part-rows=70", "--max-length=40"]
    with subprocess.Popen([*hosts.DJL_LLM, *arguments], cwd=ROOT) as process:
        hosts.wait_until((out / "part-00001.safetensors").exists)
        workers = psutil.Process(process.pid).children()
        process.kill()
    hosts.wait_until(lambda: not any(map(hosts.is_alive, workers)), seconds=5)
    done = {part: part.stat().st_mtime_ns for part in out.glob("part-*")}
    assert len(done) < 43
    (out / ".partial-3").touch()  # as from a run with more ranks
    djl_llm(*arguments)
    assert not list(out.glob(".partial-*"))
    assert {part: part.stat().st_mtime_ns for part in done} == done
    assert "cut to their first 40 tokens" in caplog.text
    assert_matches_a_loop(
        stored(out)[::97], llama, texts[::97], lambda states: states.mean(0), (0, -1), truncation=True, max_length=40
    )
    lengths = map(len, AutoTokenizer.from_pretrained(llama)(texts).input_ids)
    marks = torch.cat([load_file(part)["truncated"] for part in sorted(out.glob("part-*"))])
    assert marks.tolist() == [length > 40 for length in lengths]
    with pytest.raises(LoadError, match="another pooling"):
        djl_llm(*arguments, "--pooling=last")
    (out / "map.json").write_text(json.dumps(json.loads((out / "map.json").read_text()) | {"weights_sha256": "old"}))
    with pytest.raises(LoadError, match="another weights_sha256"):
        djl_llm(*arguments)
    with pytest.raises(LoadError, match="not an earlier run's"):
        djl_llm("map", llama, data, tmp_path)


def test_states_that_are_not_finite_stop_it_and_another_config_cannot_resume(tmp_path, llama):
    folder = shutil.copytree(llama, tmp_path / "model")
    weights = load_file(llama / "model.safetensors")
    weights["model.embed_tokens.weight"][AutoTokenizer.from_pretrained(llama).encode("z")[-1]] = torch.inf
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (tmp_path / "texts.txt").write_text("a\nz")
    arguments = ["map", folder, tmp_path / "texts.txt", tmp_path / "out", "--part-rows=1"]
    with pytest.raises(LoadError, match="Row 1's hidden states are not finite"):
        djl_llm(*arguments)
    assert [part.name for part in (tmp_path / "out").glob("part-*")] == ["part-00000.safetensors"]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    with pytest.raises(LoadError, match="another config_sha256"):
        djl_llm(*arguments)


@pytest.mark.variation  # of the workers on one node
def test_two_torchrun_nodes_share_the_parts(tmp_path, llama):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    command = [
        "-m",
        "handlers.cli",
        "map",
        llama,
        tmp_path / "texts.txt",
        tmp_path / "out",
        "--part-rows=1",
        "--pooling=last",
    ]
    nodes = [hosts.torchrun_node(tmp_path, command) for _ in range(2)]
    assert [
        node.wait(120) for node in [subprocess.Popen(line, cwd=ROOT, env=os.environ | added) for line, added in nodes]
    ] == [0, 0]
    assert_matches_a_loop(stored(tmp_path / "out"), llama, TEXTS, lambda states: states[-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_file_gives_the_same_texts(tmp_path, encoding):
    def saved(name):
        return (tmp_path / name).open("w", encoding=encoding, newline="")

    with saved("a.txt") as text, saved("a.jsonl") as lines:
        text.write("\r\n\r\n".join(TEXTS))
        lines.writelines(json.dumps({"text": record}, ensure_ascii=False) + "\r\n" for record in TEXTS)
    for name, delimiter in [("a.csv", ","), ("b.CSV", ";"), ("a.tsv", "\t")]:
        with saved(name) as table:
            csv.writer(table, delimiter=delimiter).writerows([["id", " Text"], *enumerate(TEXTS), []])
    pyarrow.parquet.write_table(pyarrow.table({"id": [0, 1, 2], "text": TEXTS}), tmp_path / "a.parquet")
    assert [list(read_texts(file, "text")) for file in tmp_path.iterdir()] == [TEXTS] * 6


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", "id,body\n1,a", "no column 'text'.*body"),
        ("a.csv", "id,text\n1,a\n2,b,c", "line 3: it has 3 fields"),
        ("a.csv", "id,text\n1,", "line 2: 'text' should be some text"),
        ("a.csv", 'text\na\n""\nb', "line 3: 'text' should be some text"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"', "line 2: a quotation mark there is closed only 2 lines later"),
        ("a.jsonl", '"a\\ud83d"', "line 1: .* only part of a character"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: 'text' should be"),
        ("a.parquet", "text", "cannot be read as Parquet"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, complaint):
    (tmp_path / name).write_text(content)
    with pytest.raises(LoadError, match=complaint):
        list(read_texts(tmp_path / name, "text"))
