"""`djl-llm generate` on batch files, and its --output."""

import json
import os
import shutil
import signal
import subprocess

import pyarrow.parquet
import pytest

from handlers.cli.prompt_files import read_prompts
from handlers.cli.results_file import open_results
from handlers.hosts import llm
from tests.support import driving, hosts
from tests.support.adapters import write_adapter
from tests.support.batches import CHAT, batch_line
from tests.support.checkpoints import write_mpt, write_reranker
from tests.support.tools import ROOT, djl_llm
from utilities.errors import LoadError
from utilities.system.api_key import KEY_VARIABLE

FLAGS = ("--max-new-tokens=3", "--temperature=1", "--seed=1")
ROWS = [{"n": float("nan"), "prompt": "é"}, {"n": 2.0, "prompt": None}, *[{"n": 3.0, "prompt": "Monday"}] * 2]
# Holds a run up at its fourth line, so that it cannot end before it is killed.
STALLING_FORMATTER = """
import os, time
from handlers import input_formatter

@input_formatter
def stall(body):
    time.sleep(float(os.environ.get("STALL_SECONDS", 0)) if body["prompt"] == "a3" else 0)
    return body
"""


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_a_batch_file_is_answered_by_several_models(tmp_path, tiny_mpt, mpt_service, monkeypatch):
    expected = driving.ask(mpt_service, CHAT)["choices"]
    lines = [
        batch_line("cut", CHAT)[:-9],
        batch_line("a", CHAT),
        batch_line("a", {"query": "a", "documents": ["b", "c"]}, "/v1/rerank"),
        batch_line("half", {"prompt": "\ud83d"}, "/v1/completions"),
    ]
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(lines), "utf-16")
    monkeypatch.setenv(KEY_VARIABLE, "for-a-server")
    reranker = write_reranker(tmp_path / "reranker")
    run = djl_llm("generate", tiny_mpt, "--prompts", tmp_path / "in.jsonl", f"--model=reranker={reranker}")
    cut, chat, ranking, half = map(json.loads, run.stdout.splitlines())
    assert (cut["custom_id"], cut["error"]["message"][:16]) == ("cut", "line 1: not JSON")
    assert (chat["response"]["body"]["choices"], len(ranking["response"]["body"]["results"])) == (expected, 2)
    assert (half["custom_id"], "only part of a character" in half["error"]["message"]) == ("half", True)
    assert (run.exit_code, "2 of 4 prompts failed" in run.stderr, "custom_id 'a'" in run.stderr) == (1, True, True)


def test_a_flag_that_a_batch_file_would_ignore_is_refused(tmp_path):
    (tmp_path / "in.json").write_text(f"[{batch_line('a', CHAT)}]")
    run = djl_llm("generate", "unused", "--prompts", tmp_path / "in.json", "--temperature=0")
    assert (run.exit_code, "--temperature has no effect" in run.stderr) == (2, True)
    (tmp_path / "in.json").write_text('{"custom_id": "a", "url": "b", "body": "Monday"}')
    assert [row.prompt for row in read_prompts(tmp_path / "in.json", "body")] == ["Monday"]
    with pytest.raises(LoadError, match="line 1: body: should be"):
        read_prompts(tmp_path / "in.json")


def test_a_batch_file_that_was_saved_as_text_is_not_taken_for_prompts(tmp_path):
    (tmp_path / "in.jsonl.txt").write_text(batch_line("a", CHAT))
    with pytest.raises(LoadError, match=r"ending in \.jsonl"):
        read_prompts(tmp_path / "in.jsonl.txt")


@pytest.mark.parametrize("name", ["in.txt", "in.jsonl", "in.csv", "in.parquet"])
def test_a_run_goes_on_from_a_torn_line_and_ends_as_an_unbroken_one(tmp_path, tiny_mpt, name):
    (tmp_path / "in.txt").write_text("é\n" + "z" * 3000 + "\nMonday\nMonday")
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "in.csv").write_text('n,prompt\n1,"é\n"\n2\n3,Monday\n3,Monday')
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    out = tmp_path / "new/out.jsonl"
    command = ("generate", tiny_mpt, "--prompts", tmp_path / name, *FLAGS, "--output", out)
    assert djl_llm(*command).exit_code == 1
    whole = out.read_bytes()
    assert ["error" in result for result in read_lines(out)] == [False, True, False, False]
    out.write_bytes(whole[:-20])
    run = djl_llm(*command, "-omax_rolling_batch_size=1")
    assert (out.read_bytes(), run.stdout, run.exit_code) == (whole, "", 1)
    assert "already has 3 of the 4 results, of which 1 failed" in run.stderr
    assert "\n3 tokens in" in run.stderr


def test_a_batch_that_is_killed_loses_nothing_and_repeats_nothing(tmp_path, tiny_mpt, mpt_service):
    bodies = [{"prompt": f"a{number}", "max_tokens": 9, "seed": 1} for number in range(6)]
    lines = [batch_line(str(number), body, "/v1/completions") for number, body in enumerate(bodies)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    out = tmp_path / "out.jsonl"
    (hooks := tmp_path / "hooks.py").write_text(STALLING_FORMATTER)
    arguments = ["generate", tiny_mpt, "--prompts", tmp_path / "in.jsonl", "--output", out, f"-oformatters={hooks}"]
    command = [*hosts.DJL_LLM, *arguments, "-omax_rolling_batch_size=1"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"STALL_SECONDS": "120"}) as process:
        hosts.wait_until(lambda: process.poll() is not None or (out.exists() and out.read_bytes().count(b"\n") == 3))
        process.kill()
    kept = out.read_bytes()
    assert process.returncode == -signal.SIGKILL
    assert djl_llm(*arguments).exit_code == 0
    assert out.read_bytes().startswith(kept)  # a line that was answered again would have a new id
    unbroken = driving.chunks_for(mpt_service, "\n".join(lines).encode(), {"content-type": "application/jsonlines"})
    for result, chunk in zip(read_lines(out), unbroken, strict=True):
        expected = json.loads(chunk.data)
        assert result["custom_id"] == expected["custom_id"]
        assert result["response"]["body"]["choices"] == expected["response"]["body"]["choices"]


def test_only_the_same_job_may_add_to_the_output(tmp_path, tiny_mpt):
    prompts, out = tmp_path / "in.txt", tmp_path / "out.jsonl"
    prompts.write_text("a\nb\nc")
    model = shutil.copytree(tiny_mpt, tmp_path / "model")

    def run(*flags, model=model):
        return djl_llm("generate", model, "--prompts", prompts, "--output", out, *FLAGS, *flags)

    def check_refusal(complaint, *flags, **arguments):
        before = out.read_bytes()
        with pytest.raises(LoadError, match=complaint):
            run(*flags, **arguments)
        assert out.read_bytes() == before

    out.write_text("mine")
    check_refusal("already exists")
    assert run("--force").exit_code == 0
    first, _, third = out.read_text().splitlines(keepends=True)
    prompts.write_text("a\r\n\r\nb\r\nc\r\n", "utf-16")
    finished = run(model=shutil.copytree(model, tmp_path / "moved/model"))
    assert (finished.exit_code, "has 3 of the 3" in finished.stderr, "tokens/s" in finished.stderr) == (0, True, False)

    check_refusal("--seed was 1 and is now 2; --system was not given and is now 'x'", "--seed=2", "--system=x")
    check_refusal("option.quantize was not given and is now 'int8'", "-oquantize=int8")
    check_refusal("--adapter has changed", "--adapter", write_adapter(tmp_path / "adapter", tiny_mpt))
    check_refusal("the checkpoint has changed", model=write_mpt(tmp_path / "other/model", n_layers=1))
    check_refusal("which is in use", "--force", "--output", prompts)
    with open_results(out, {}):
        check_refusal("Another run is writing", "--force")
    out.write_text(first + third)
    check_refusal("line 2 is not the result of row 2")
    prompts.write_text("a\nb\nd")
    check_refusal("the input has changed")


def test_a_model_that_is_lost_leaves_the_rest_for_the_next_run(tmp_path, tiny_mpt, monkeypatch):
    (tmp_path / "in.txt").write_text("a\nb\nc\nd\ne\nf")
    out = tmp_path / "out.jsonl"
    command = ("generate", tiny_mpt, "--prompts", tmp_path / "in.txt", *FLAGS, "--output", out)
    service = driving.load(tiny_mpt, max_rolling_batch_size=1)
    driving.fail_at_step(service, 8, for_good=True)
    with monkeypatch.context() as patched:
        patched.setattr(llm, "load", lambda _: service)
        with pytest.raises(LoadError, match="The output is unfinished"):
            djl_llm(*command)
    assert djl_llm(*command).exit_code == 0
    assert [(result["prompt"], result["generated_tokens"]) for result in read_lines(out)] == [(p, 3) for p in "abcdef"]
