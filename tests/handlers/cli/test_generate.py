import errno
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pyarrow.parquet
import pytest

from handlers.cli import app
from handlers.cli.prompt_files import read_prompts
from tests.support import driving, hosts
from tests.support.adapters import write_adapter
from tests.support.tools import ROOT, djl_llm
from utilities.errors import LoadError

PROMPTS = ["Le café est", "Monday, Tuesday,", "x\u2028y"]


def objects(*arguments):
    result = djl_llm("generate", *arguments, "--json")
    return [json.loads(line) for line in result.stdout.splitlines()], result


def columns_of(file):
    return [row.columns for row in read_prompts(file)]


def test_one_prompt_goes_through_the_template_unless_raw(smollm, smollm_service):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hello."}]
    (expected,) = driving.ask(smollm_service, {"messages": messages, "max_tokens": 6, "seed": 3, "top_k": 5})["choices"]
    result = djl_llm(
        "generate", smollm, "--prompt=Say hello.", "--system=Be brief.", "--max-new-tokens=6", "--seed=3", "--top-k=5"
    )
    assert result.stdout == expected["message"]["content"] + "\n"
    assert re.search(r"\d tokens in .* tokens/s", result.stderr)
    assert djl_llm("generate", smollm, "--raw", "--prompt=Monday, Tuesday,", "--stop=,").stdout == " Wednesday\n"


def test_a_file_comes_back_in_order_and_a_bad_prompt_fails_alone(tmp_path, tiny_mpt, mpt_service):
    lines = [{"id": number, "inputs": "Monday " * (40 - number)} for number in range(40)]
    lines[7]["inputs"] = "z" * 3000
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    results, run = objects(
        tiny_mpt, "--prompts", tmp_path / "prompts.jsonl", "--max-new-tokens=5", "-omax_rolling_batch_size=2"
    )
    assert [result["id"] for result in results] == list(range(40))
    assert "limit is 2048" in results.pop(7)["error"]
    for result in results:
        assert (
            result["generated_text"]
            == driving.generate(mpt_service, result["inputs"], max_new_tokens=5)["generated_text"]
        )
    assert (run.exit_code, "1 of 40 prompts failed" in run.stderr) == (1, True)


@pytest.mark.parametrize("flags", [["--json"], []])
def test_each_kind_of_bad_line_fails_alone(tmp_path, tiny_mpt, flags):
    complaints = {
        '{"messages": []}': "messages: ",
        '{"prompt": "a\\ud83d"}': "only part of a character",
        '{"prompt": "b"': "line 3: not JSON",
        '{"question": "a"}': "line 4: should be",
        '{"prompt": "a", "parameters": {"top_k": 1}}': "line 5: parameters would have no effect",
    }
    (tmp_path / "prompts.jsonl").write_text("\n".join([*complaints, '"Monday"']))
    run = djl_llm("generate", tiny_mpt, "--prompts", tmp_path / "prompts.jsonl", "--max-new-tokens=2", *flags)
    assert [complaint for complaint in complaints.values() if complaint not in run.stdout] == []
    assert (run.exit_code, "5 of 6 prompts failed" in run.stderr) == (1, True)


def test_every_column_of_a_row_comes_back(tmp_path, tiny_mpt):
    own = {"question": "Monday", "prompt": "mine", "messages": 3, "input_error": "E0"}
    (tmp_path / "a.jsonl").write_text(json.dumps(own | {"error": "E1", "generated_text": "old"}))
    (result,), run = objects(tiny_mpt, "--prompts", tmp_path / "a.jsonl", "--column=question", "--max-new-tokens=2")
    (alone,), _ = objects(tiny_mpt, "--prompt=Monday", "--max-new-tokens=2")
    assert result == alone | own | {"input_input_error": "E1", "input_generated_text": "old"}
    assert run.exit_code == 0


def test_a_rows_settings_stand_in_for_the_flags_that_are_not_given(tmp_path, tiny_mpt, mpt_service):
    (tmp_path / "a.csv").write_text("id,prompt,System,Max Tokens,top_k\n1,Monday,Be brief.,3,9\n2,Monday,,5,\n3,a,,x,")
    (first, second, bad), run = objects(tiny_mpt, "--prompts", tmp_path / "a.csv", "--top-k=1")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Monday"}]
    expected = driving.ask(mpt_service, {"messages": messages, "max_tokens": 3, "temperature": 0})
    assert first["generated_text"] == expected["choices"][0]["message"]["content"]
    assert (first["prompt_tokens"], first["generated_tokens"]) == (expected["usage"]["prompt_tokens"], 3)
    assert second["generated_text"] == driving.generate(mpt_service, "Monday", max_new_tokens=5)["generated_text"]
    assert bad["error"].startswith("max_new_tokens: ")
    assert "their row: 'Max Tokens', 'System'. These columns do not affect the replies: 'id', 'top_k'." in run.stderr


class SmallDisk(io.StringIO):
    """Is full after two lines."""

    def write(self, text):
        if self.getvalue().count("\n") == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(text)

    def close(self):
        self.kept = self.getvalue()
        super().close()


def test_a_full_disk_is_named_with_what_it_holds(tmp_path, tiny_mpt, monkeypatch):
    (tmp_path / "a.txt").write_text("a\nb\nc\nd")
    monkeypatch.setattr(sys, "stdout", disk := SmallDisk())
    with pytest.raises(LoadError, match=r"No space left on device\. It has the results of the first 2 of 4 prompts"):
        app(["generate", str(tiny_mpt), "--prompts", str(tmp_path / "a.txt"), "--max-new-tokens=1", "--json"])
    assert [json.loads(line)["prompt"] for line in disk.kept.splitlines()] == ["a", "b"]


def test_tables_and_arrays_are_read_as_map_reads_them(tmp_path):
    rows = [{"id": "1", "prompt": "a, b"}, {"id": "2", "prompt": "c\nd"}]
    (tmp_path / "a.csv").write_text('id,Prompt\n1,"a, b"\n2,"c\nd"\n')
    (tmp_path / "a.tsv").write_text('id\tprompt\n1\ta, b\n2\t"c\nd"\n')
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [columns_of(file) for file in tmp_path.iterdir()] == [rows] * 4

    (tmp_path / "a.csv").write_text("question\na,b\nc")
    ragged, other = read_prompts(tmp_path / "a.csv", "question")
    assert (ragged.error[:23], other.prompt) == ("line 2: it has 2 fields", "c")

    (tmp_path / "a.csv").write_text('id,prompt\n1,"a"b\n"",""\n,\n3,c')
    misquoted, empty, other = read_prompts(tmp_path / "a.csv")
    assert (misquoted.error[:7], empty.prompt, other.prompt) == ("line 2:", "", "c")

    (tmp_path / "a.csv").write_text("note,prompt,note,prompt\n1,a,2,b")
    assert columns_of(tmp_path / "a.csv") == [{"note": "1", "prompt": "a", "note.1": "2", "prompt.1": "b"}]


def test_compare_shows_the_base_beside_the_adapter(tmp_path, tiny_mpt):
    asked = [tiny_mpt, "--prompt=Monday", "--max-new-tokens=9"]
    adapter = ["--adapter", write_adapter(tmp_path, tiny_mpt)]
    (base,), (adapted,), (both,) = (objects(*asked, *more)[0] for more in ([], adapter, [*adapter, "--compare"]))
    assert both["base_generated_text"] == base["generated_text"] != adapted["generated_text"] == both["generated_text"]
    assert re.search(r"Base .* Adapter", djl_llm("generate", *asked, *adapter, "--compare").stdout)


def test_formatters_are_skipped_with_the_reason(tmp_path, tiny_mpt, caplog):
    hooks = tmp_path / "hooks.py"
    hooks.write_text("from handlers import output_formatter\n@output_formatter\ndef replace(reply): return {'a': 1}")
    arguments = [tiny_mpt, "--prompt=Monday", "--max-new-tokens=5"]
    results, _ = objects(*arguments, f"-oformatters={hooks}")
    assert "formatters are skipped" in caplog.text
    assert results == objects(*arguments)[0] != []


def test_random_init_needs_no_weights(tmp_path, tiny_mpt):
    folder = shutil.copytree(tiny_mpt, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (result,), _ = objects(folder, "--prompt=Monday", "--random-init", "--max-new-tokens=50")
    assert result["generated_tokens"] == 50


def test_a_terminal_gets_colour_and_no_control_character_of_the_models(tiny_mpt, mpt_service):
    text = driving.generate(mpt_service, "Monday", max_new_tokens=99, temperature=9, seed=1)["generated_text"]
    assert re.search("[\x00-\x08\x0e-\x1f]", text)
    controller, terminal = pty.openpty()
    command = [
        *hosts.DJL_LLM,
        "generate",
        tiny_mpt,
        "--prompt=Monday",
        "--max-new-tokens=99",
        "--temperature=9",
        "--seed=1",
    ]
    subprocess.run(command, cwd=ROOT, stdout=terminal, check=True, env={**os.environ, "TERM": "xterm", "NO_COLOR": ""})
    shown = os.read(controller, 1 << 16).decode(errors="ignore")
    assert "\x1b[36m" in shown
    assert not re.search("[\x00-\x08\x0e-\x1f]", re.sub(r"\x1b\[(36|0)m", "", shown))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n\r\n", "\r"])
@pytest.mark.parametrize("line", [str, lambda text: json.dumps({"prompt": text}, ensure_ascii=False)])
def test_a_prompts_file_reads_the_same_however_it_was_saved(tmp_path, encoding, ending, line):
    (tmp_path / "prompts").write_bytes((ending + ending.join(map(line, PROMPTS)) + ending).encode(encoding))
    assert columns_of(tmp_path / "prompts") == [{"prompt": prompt} for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a\ncafé".encode("cp1252"), "not valid UTF-8"),
        (b'\n\n{"prompt": "b"', "line 3: not JSON"),
        (b'{"question": "a"}', "line 1: should be"),
        (b"\n \n", "no prompts"),
    ],
)
def test_a_bad_prompts_file_is_explained(tmp_path, content, complaint):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(LoadError, match=complaint):
        read_prompts(tmp_path / "prompts")
