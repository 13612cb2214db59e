"""What `djl-llm serve` prints of DJL Serving's log."""

import re
import subprocess

import httpx

from handlers.hosts.djl.console import Console
from tests.support import hosts
from tests.support.checkpoints import write_mpt
from tests.support.tools import ROOT, require_djl_serving


def java(level, logger, message):
    return f"\x1b[32m{level:5}\x1b[m \x1b[92m{logger}\x1b[m {message}\n"


def worker(line):
    return java("INFO", "PyProcess", f"W-159-model-stdout: {line}")


FAILURE = [worker("ERROR::Failed invoke service.invoke_handler_async()"), worker("Traceback (most recent call last):")]


def test_the_workers_lines_and_djls_complaints_are_printed(capsys):
    Console().relay(
        [
            "A line from the JVM\n",
            java("INFO", "ModelServer", ""),
            "Number of CPUs: 2\n",
            java("WARN", "LmiUtils", "Unable to fetch the HuggingFace Model Config for the specified model."),
            worker("INFO::Python engine started."),
            worker("INFO::request id=a::b status=200"),
            java("INFO", "AsyncRequestManager", "Request [a] completed"),
            java("ERROR", "ModelServer", "Unexpected error"),
            "java.net.BindException\n",
            "[INFO ] PyProcess - W-7-model-stderr: in DJL's plain layout\n",
        ]
    )
    assert capsys.readouterr().out.splitlines() == [
        "A line from the JVM",
        "INFO request id=a::b status=200",
        "ERROR ModelServer Unexpected error",
        "java.net.BindException",
        "in DJL's plain layout",
    ]


def test_a_refused_load_is_its_message(capsys):
    console = Console()
    console.relay([*FAILURE, worker("utilities.errors.LoadError: too large"), java("ERROR", "PyProcess", "Restarting")])
    assert (console.load_error(), capsys.readouterr().out) == ("too large", "")


def test_a_crash_of_the_jvm_is_printed_after_a_quiet_line(capsys):
    Console().relay([java("INFO", "ModelServer", "Started"), "# A fatal error has been detected\n", "Aborted\n"])
    assert capsys.readouterr().out == "# A fatal error has been detected\nAborted\n"


def test_any_other_failure_keeps_its_traceback(capsys):
    console = Console()
    console.relay([*FAILURE, worker("KeyError: 'a'")])
    assert console.load_error() is None
    console.end_loading()
    console.relay(FAILURE)
    printed = capsys.readouterr().out
    assert (printed.count("Traceback"), printed.count("KeyError: 'a'")) == (2, 1)


def test_a_start_takes_a_few_lines_and_says_where_the_metrics_are(tiny_mpt):
    with hosts.start("serving", tiny_mpt) as server:
        hosts.wait_until(lambda: "Ready at" in server.log)
        assert len(server.log.splitlines()) < 15, server.log
        management = re.search(r"management API is at (\S+)", server.log)[1]
        assert "djl_llm_kv_pages" in httpx.get(f"{management}/metrics", trust_env=False).text


def test_verbose_prints_it_all_and_otherwise_a_refusal_is_one_line(tmp_path):
    require_djl_serving()
    command = [*hosts.DJL_LLM, "serve", write_mpt(tmp_path, attn_config={"prefix_lm": True}), "--port=0"]
    quiet, verbose = (
        subprocess.run(command + flags, cwd=ROOT, capture_output=True, text=True, timeout=120)
        for flags in ([], ["--verbose"])
    )
    assert quiet.stdout == ""
    assert re.search(r"^Error: the config sets attn_config.prefix_lm", quiet.stderr, re.MULTILINE)
    assert ("Starting djl-serving" in verbose.stdout, "prefix_lm" in verbose.stdout) == (True, True)
