"""Check, tune and measure a GPU in one run: python -m benchmarks.gpu.bringup --out DIR --seconds 540

Run it from the repository's root. It needs no installation, no network and no model. The exit status is 1 if a result
is wrong or a case fails, and 3 if all is right so far but time or memory ran short. docs/gpu.md describes the stages.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.results import DONE, FAILED, UNFINISHED, Results, Run, select
from benchmarks.gpu.summary import exit_status, summarize
from benchmarks.gpu.supervisor import Part, Supervisor

MACHINE = Part("machine", "machine", ".machine:cases", share=0)
# Triton compiles on one core, for seconds a kernel. So the parts that time nothing run on many cores, and leave every
# kernel in Triton's cache for those that do. Time that a part does not use goes to the later ones.
PARTS = [
    Part("check", "check", ".check:cases", 27, patience=60, slow_cases=("graphs", "the C++"), is_parallel=True),
    Part("tune", "candidates", ".tune:candidate_cases", 13, patience=45, is_parallel=True, is_open_ended=True),
    Part("tune", "timing", ".tune:timing_cases", 9, patience=20, is_open_ended=True),
    Part("serve", "serve", ".serve:cases", 43, patience=110, is_isolated=True),
    Part("cpu", "cpu", ".cpu:cases", 8),
    Part("serve", "vllm", ".peer:cases", 25, patience=200, is_isolated=True, is_open_ended=True, is_peer=True),
]
USUAL_SECONDS = 540
MIN_RETRY_SECONDS = 15
STAGES = list(dict.fromkeys(part.stage for part in PARTS))
CLOSING_SECONDS = 5  # to stop the workers, delete the caches and write the summary


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.bringup", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results, the log and the tiles")
    parser.add_argument("--seconds", type=int, default=USUAL_SECONDS, help="the time that it ends within")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels to use, for this run alone")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="run only these")
    parser.add_argument("--only", default="", help="run only the cases in whose names this regex is found")
    parser.add_argument("--workers", type=int, help="how many processes compile at once. It follows the machine")
    parser.add_argument("--tiny", action="store_true", help="toy shapes in Triton's interpreter, which needs no GPU")
    arguments = parser.parse_args()
    if arguments.seconds <= CLOSING_SECONDS:
        parser.error(f"--seconds should be more than {CLOSING_SECONDS}")
    if arguments.workers is not None and arguments.workers < 1:
        parser.error("--workers should be 1 or more")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"--wheels names {arguments.wheels}, which has no .whl file")
    try:
        re.compile(arguments.only)
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / "results.jsonl").touch()
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    except OSError as error:
        parser.error(f"--out cannot be written: {error}")
    return arguments


def set_environment(scratch: Path, is_tiny: bool) -> None:
    """Set the variables that the workers inherit. A cache that the user has named is kept for the next run."""
    os.environ.setdefault("TRITON_CACHE_DIR", str(scratch / "triton"))
    os.environ.setdefault("DJL_LLM_CACHE", str(scratch / "djl-llm"))
    os.environ.setdefault("VLLM_CACHE_ROOT", str(scratch / "vllm"))
    os.environ["TMPDIR"] = str(scratch)  # a worker that is killed leaves its files
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(is_tiny))}
    if is_tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def install_wheels(wheels: Path, target: Path, results: Results, seconds: float) -> bool:
    """Install the wheels into a folder that only this run has on its path, and return whether that worked."""
    options = ["--quiet", "--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", target, *sorted(wheels.glob("*.whl"))]
    try:
        subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=True)
        ending = {"status": DONE}
    except subprocess.CalledProcessError as error:
        ending = {"status": FAILED, "reason": " ".join(error.stderr.split())}
    except subprocess.TimeoutExpired:
        ending = {"status": UNFINISHED}
    results.add({"stage": MACHINE.stage, "part": MACHINE.name, "case": "wheels"} | ending)
    sys.path.insert(0, str(target))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))
    return ending["status"] == DONE


def run_parts(arguments: argparse.Namespace, results: Results, scratch: Path, deadline: float) -> None:
    run = Run(arguments.out.resolve(), arguments.tiny, [])
    set_environment(scratch, run.is_tiny)
    if arguments.wheels and not install_wheels(arguments.wheels, scratch / "site", results, _left(deadline)):
        return
    Supervisor(MACHINE, run, results, _left(deadline)).run(workers=1)
    if not select(results.lines, "status", case="machine", status=DONE):
        return
    workers = arguments.workers or select(results.lines, "workers")[0]["workers"]
    has_peer = not run.is_tiny and importlib.util.find_spec("vllm")
    parts = [part for part in PARTS if part.stage in arguments.stages and (has_peer or not part.is_peer)]

    def run_part(part: Part, seconds: float, workers: int) -> None:
        print(f"{_left(deadline):4.0f} s left: {part.name}, for at most {seconds:.0f} s", flush=True)
        patience = part.patience * max(arguments.seconds / USUAL_SECONDS, 1)  # a slow machine is given more time
        supervisor = Supervisor(part._replace(patience=patience), run, results, seconds, arguments.only)
        supervisor.run(workers if part.is_parallel else 1)
        if select(results.lines, "table"):
            os.environ["DJL_LLM_TILES"] = str(run.out)

    ours, peers = ([part for part in parts if part.is_peer == is_peer] for is_peer in (False, True))
    for index, part in enumerate(ours):
        run_part(part, _left(deadline) * part.share / sum(later.share for later in parts[index:]), workers)
    for part in ours:  # the time that is left goes first to what had too little
        if part.is_open_ended or _left(deadline) < MIN_RETRY_SECONDS:
            continue
        if unfinished := results.take_unfinished(part.name):
            lacked_only_memory = all("reason" in line for line in unfinished)  # a lack of time gives no reason
            run_part(part, _left(deadline), 1 if lacked_only_memory else workers)
    for part in peers:
        run_part(part, _left(deadline), workers)


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds - CLOSING_SECONDS
    results = Results(arguments.out / "results.jsonl")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="bringup-", ignore_cleanup_errors=True) as scratch:
        try:
            run_parts(arguments, results, Path(scratch), deadline)
        except KeyboardInterrupt:
            results.add({"stage": MACHINE.stage, "part": MACHINE.name, "case": "interrupted", "status": UNFINISHED})
    summary = summarize(results.lines, [MACHINE, *PARTS])
    (arguments.out / "summary.txt").write_text(summary)
    print(f"\n{summary}", end="")
    return exit_status(results.lines, [MACHINE, *PARTS])


if __name__ == "__main__":
    sys.exit(main())
