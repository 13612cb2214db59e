import json
import logging
import os
import pty
import re
import signal
import subprocess

import pytest

from handlers.cli.common import REQUEST_LOGGER
from tests.support import driving, hosts
from tests.support.adapters import write_adapter
from tests.support.tools import ROOT, djl_llm
from utilities.errors import LoadError


def reply_to(service, *contents, system=None, **parameters):
    """Return the server's reply to a conversation, whose turns alternate between the user and the assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]
    return driving.ask(service, {"messages": messages, **parameters})["choices"][0]["message"]["content"]


def test_each_line_is_answered_with_the_history_until_it_is_cleared(smollm, smollm_service):
    settings = {"system": "Be brief.", "max_tokens": 12, "top_k": 3, "seed": 3}
    first = reply_to(smollm_service, "My name is Zelda.", **settings)
    remembering = reply_to(smollm_service, "My name is Zelda.", first, "What is my name?", **settings)
    forgetting = reply_to(smollm_service, "What is my name?", **settings)
    assert remembering != forgetting
    typed = "My name is Zelda.\r\n\nWhat is my name?\n/clear\nWhat is my name?"
    flags = ["--system=Be brief.", "--max-new-tokens=12", "--top-k=3", "--seed=3", "-omax_model_len=256"]
    assert djl_llm("chat", smollm, *flags, stdin=typed).stdout == f"{first}\n{remembering}\n{forgetting}\n"


def test_an_adapter_is_used_as_generate_uses_it(tmp_path, tiny_mpt):
    arguments = [tiny_mpt, "--system=Hi", "--max-new-tokens=9"]
    adapter = ["--adapter", write_adapter(tmp_path, tiny_mpt)]
    adapted = djl_llm("chat", *arguments, *adapter, stdin="Monday")
    assert adapted.stdout == djl_llm("generate", *arguments, *adapter, "--prompt=Monday").stdout
    assert adapted.stdout != djl_llm("chat", *arguments, stdin="Monday").stdout
    assert "Cut off at 9 tokens" in adapted.stderr


def test_piped_input_survives_a_stray_byte_and_ends_at_a_refusal(tiny_mpt):
    with pytest.raises(LoadError, match="limit is 2048"):
        djl_llm("chat", tiny_mpt, "--max-new-tokens=1", stdin=b"caf\xe9\n" + b"z" * 3000)


def test_a_bad_flag_is_refused_before_the_load():
    with pytest.raises(LoadError, match="top_p"):
        djl_llm("chat", "./no-such-model", "--top-p=7")


def test_an_interrupted_reply_is_cancelled(tiny_mpt, monkeypatch, caplog):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("handlers.cli.chat_session.ReplyPrinter.print", press_ctrl_c)
    caplog.set_level(logging.INFO, REQUEST_LOGGER)
    assert djl_llm("chat", tiny_mpt, "--max-new-tokens=1900", stdin="Monday").exit_code != 0
    assert "status=499" in caplog.text


def read_until(controller, pattern):
    shown = ""
    while not re.search(pattern, shown, re.DOTALL):
        shown += os.read(controller, 1 << 16).decode(errors="replace")
    return shown


def test_in_a_terminal_ctrl_c_stops_a_reply_an_error_is_survived_and_ctrl_d_leaves(tiny_mpt):
    flags = ["--max-new-tokens=1500", "-olog_prompts=true", "-oattention_backend=torch"]  # slow enough to interrupt
    controller, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    command = [*hosts.DJL_LLM, "chat", tiny_mpt, *flags]
    process = subprocess.Popen(command, cwd=ROOT, env={**os.environ, "TERM": "dumb"}, **streams)
    os.close(terminal)

    def type_until(keys, pattern):
        os.write(controller, keys.encode())
        return read_until(controller, pattern)

    def interrupt():
        process.send_signal(signal.SIGINT)
        return read_until(controller, "\n> $")

    try:
        read_until(controller, "\n> $")
        type_until("Monday\n", r"prompts id=[^\n]*\n.{9}")
        assert "Cut off" not in interrupt()
        assert "/clear" in type_until("z" * 3000 + "\n", "limit is 2048.*\n> $")
        logged = re.search(r"prompts id=\w+ (.*)", type_until("Friday\n", r"prompts id=[^\n]*\n.{9}"))
        interrupt()
        os.write(controller, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(controller)
    (prompt,) = json.loads(logged[1])
    assert re.search("Monday.*Friday", prompt, re.DOTALL)
    assert "z" * 3000 not in prompt
