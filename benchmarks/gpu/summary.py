"""Turn a run's lines into a page of text, and into the command's exit status."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.gpu.results import DONE, FAULTS, RIGHT, SKIPPED, UNFINISHED, Line, select
from benchmarks.gpu.supervisor import LOG, Part

VERDICTS = {
    0: "Every result was right.",
    1: f"FAILED. {LOG} has the tracebacks, and --only runs a case again.",
    3: "INCOMPLETE. No result was wrong, but not all were reached. Raise --seconds, or for memory lower --workers.",
}
MAX_LISTED = 12
TOP_KERNELS = 4
ONE_STREAM = "1 stream"


def exit_status(lines: list[Line], parts: Sequence[Part]) -> int:
    ours = {part.name: part for part in parts if not part.is_peer}
    statuses = [(line["status"], ours[line["part"]]) for line in select(lines, "status") if line["part"] in ours]
    if any(status in FAULTS for status, _ in statuses):
        return 1
    has_run_a_case = any(status == DONE and part.share for status, part in statuses)
    is_short = any(status == UNFINISHED and not part.is_open_ended for status, part in statuses)
    return 3 if is_short or not has_run_a_case else 0


def summarize(lines: list[Line], parts: Sequence[Part]) -> str:
    """Return the summary. The faults and the verdict come last, where a terminal or a log's tail shows them."""
    sections = [_machine, _tune, _serve, _kernels, _cpu, _progress, _faults]
    paragraphs = ["\n".join(section(lines)) for section in sections]
    return "\n\n".join([*filter(None, paragraphs), VERDICTS[exit_status(lines, parts)]]) + "\n"


def _machine(lines: list[Line]) -> Iterator[str]:
    for line in select(lines, "gpu"):
        peaks = f"reads {line['gb_per_s']:.0f} GB/s, and multiplies at {line['tflop_per_s']:.0f} TFLOP/s"
        yield f"{line['gpu']} ({line['architecture']}) {peaks} in {line['dtype']}."
        versions = ", ".join(f"{name} {version}" for name, version in line["versions"].items())
        yield f"{line['cores']} cores of {line['processor']}, {versions}"
        if line["architecture"] == "interpreter":
            yield "The shapes are toys, so no time below means anything."


def _tune(lines: list[Line]) -> Iterator[str]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    timed = select(lines, "best_us")
    for line in timed:
        name, rows = line["case"].rsplit(", ", 1)
        ratio = f" {line['best_us'] / line['baseline_us']:.2f}" if line["baseline_us"] else ""
        cells[name][rows] = f"{line['best_us']:.0f}{ratio}"
    if timed:
        yield "tune: microseconds with the best tiles, and their ratio to cuBLAS's or SDPA's in 16 bits"
        yield from _table("rows", cells, sorted({rows for row in cells.values() for rows in row}, key=int))
        gains = [line["default_us"] / line["best_us"] for line in timed]
        yield f"The best tiles are up to {max(gains):.2f} times as fast as the defaults."
    for line in select(lines, "table")[-1:]:
        yield f"{line['table']} has {line['problems']} problems. To use it, set DJL_LLM_TILES to its folder."


def _serve(lines: list[Line]) -> Iterator[str]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for line in select(lines, "load_seconds", stage="check"):
        cells["first load of 2 layers, s"][line["case"].split(", ")[-1]] = f"{line['load_seconds']:.0f}"
    for line in select(lines, "load_seconds", part="serve"):
        cells["load, s"][line["case"]] = f"{line['load_seconds']:.1f}"
        for rate in select(lines, "tokens_per_s", part="serve", case=line["case"], workload=ONE_STREAM):
            share = rate["tokens_per_s"] * line["gb_per_token"] / select(lines, "gpu")[0]["gb_per_s"]
            cells[f"{ONE_STREAM}, of the bandwidth"][line["case"]] = f"{share:.0%}"
    for line in select(lines, "load_seconds", part="vllm"):
        cells["vLLM's load, s"][line["case"]] = f"{line['load_seconds']:.1f}"
    for line in sorted(select(lines, "workload", part="serve"), key=_by_streams):
        cell = f"{line['tokens_per_s']:.0f}" if "tokens_per_s" in line else "no room"
        for peer in select(lines, "tokens_per_s", part="vllm", case=line["case"], workload=line["workload"]):
            cell += f" ({peer['tokens_per_s']:.0f})"
        cells[line["workload"]][line["case"]] = cell
    if cells:
        yield "serve: tokens a second" + (" (and vLLM's)" if select(lines, "part", part="vllm") else "")
        yield from _table("", cells, list(dict.fromkeys(model for row in cells.values() for model in row)))


def _by_streams(line: Line) -> tuple[bool, int]:
    count = line["workload"].split()[0]
    return (True, 0) if not count.isdigit() else ("," in line["workload"], int(count))


def _kernels(lines: list[Line]) -> Iterator[str]:
    for line in select(lines, "kernel_ms"):
        if not (total := sum(line["kernel_ms"].values())):
            yield f"{line['case']}, {line['profiled']}: the profiler saw no kernel. {LOG} may say why."
            continue
        slowest = [f"{name[-32:]} {ms / total:.0%}" for name, ms in line["kernel_ms"].items()][:TOP_KERNELS]
        timed = select(lines, "step_ms", part="serve", case=line["case"], workload=line["profiled"])
        of_the_step = "".join(f" of {each['step_ms']:.2f}" for each in timed[-1:])
        yield f"{line['case']}, {line['profiled']}: kernels take {total:.2f} ms{of_the_step}: {', '.join(slowest)}"


def _cpu(lines: list[Line]) -> Iterator[str]:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    measured = select(lines, "threads")
    for line in measured:
        threads = str(line["threads"])
        for name, rate in line["rates"].items():
            cells[f"{line['case']}, {name}"][threads] = f"{rate:.0f}"
        cells[f"{line['case']}, of the bandwidth"][threads] = f"{line['gb_per_s'] / line['peak_gb_per_s']:.0%}"
    if measured:
        yield f"cpu: tokens a second with the kernels for {measured[0]['instruction_set']}"
        yield from _table("threads", cells, sorted({str(line["threads"]) for line in measured}, key=int))


def _progress(lines: list[Line]) -> Iterator[str]:
    for part in dict.fromkeys(line["part"] for line in lines):
        counts = Counter(line["status"] for line in select(lines, "status", part=part))
        right = counts.pop(RIGHT, 0)
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        yield f"{part}: {tally}" + (f", with {right} right results" if right else "")


def _faults(lines: list[Line]) -> Iterator[str]:
    """List the faults, and then the cases that were left out for a reason."""
    faults = [line for line in select(lines, "status") if line["status"] in FAULTS]
    left_out = [line for line in select(lines, "reason") if line.get("status") in (SKIPPED, UNFINISHED)]
    listed = faults + [line for line in left_out if "tile" not in line]
    for line in listed[:MAX_LISTED]:
        what = ", ".join(line[key] for key in ("part", "case", "compared", "tile") if line.get(key))
        error = "a value that is not finite" if line.get("error") is None else f"an error of {line['error']:.2g}"
        why = line.get("reason") or f"{error}, where {line['allowed']:.2g} is allowed"
        yield f"{line['status'].upper()} {what}: {why}"
    if len(listed) > MAX_LISTED:
        yield f"results.jsonl has {len(listed) - MAX_LISTED} more."


def _table(corner: str, cells: dict[str, dict[str, str]], columns: list[str]) -> Iterator[str]:
    rows = [[corner, *columns], *([name, *(row.get(column, "") for column in columns)] for name, row in cells.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *values in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]).rstrip()
