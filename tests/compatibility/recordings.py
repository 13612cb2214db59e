"""Find the releases' folders, read and write their files, and compare a recording with what happens today."""

import json
import math
from pathlib import Path

import pytest

HERE = Path(__file__).parent
INPUTS = HERE / "inputs"
RELEASES = sorted(file.parent for file in HERE.glob("*/surface.json"))
PLACEHOLDER = "{inputs}"  # stands for INPUTS, which is somewhere else in each clone
FROZEN = ".txt"  # ends the name of a release's Python file, so that no linter or refactoring changes it
TOLERANCE = 0.01  # the back ends differ by about a tenth of it

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def each_release_with(name):
    """Run a test for each release whose recording has this file or folder."""
    releases = [release for release in RELEASES if (release / name).exists()]
    return pytest.mark.parametrize("release", releases, ids=lambda release: release.name)


def read(file):
    """Read JSON, or JSON Lines as a list."""
    text = file.read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if file.suffix == ".jsonl" else json.loads(text)


def write(file, content):
    """Write JSON, or a list as JSON Lines."""
    if file.suffix == ".jsonl":
        lines = [json.dumps(each, ensure_ascii=False) for each in content]
    else:
        lines = [json.dumps(content, ensure_ascii=False, indent=1)]
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")


def with_paths(content):
    """Put this clone's path in place of the placeholder."""
    return json.loads(json.dumps(content).replace(PLACEHOLDER, INPUTS.resolve().as_posix()))


def exchanges_in(file):
    """Return the questions and answers that any release recorded in `file`, by their release and name."""
    files = HERE.glob(f"*/{file}")
    return {f"{found.parent.name}-{each['name']}": each for found in sorted(files) for each in read(found)}


def is_recorded(exchange, file):
    """Whether a release has recorded this question, with an answer that holds all of this one."""
    return any(
        each["question"] == exchange["question"]
        and not any(_differences(exchange["answer"], each["answer"], TOLERANCE, ""))
        for each in exchanges_in(file).values()
    )


def each_exchange(file):
    """Run a test for each question and answer that any release recorded in `file`."""
    exchanges = exchanges_in(file)
    return pytest.mark.parametrize(
        ("question", "answer"), [(each["question"], each["answer"]) for each in exchanges.values()], ids=list(exchanges)
    )


def assert_kept(recorded, today, tolerance=TOLERANCE):
    """Check that everything recorded is still there with the same value. Only keys may have been added."""
    found = list(_differences(recorded, today, tolerance, ""))
    assert not found, "\n".join(found)


def _differences(recorded, today, tolerance, place):
    if isinstance(recorded, dict) and isinstance(today, dict):
        for key, value in recorded.items():
            if key in today:
                yield from _differences(value, today[key], tolerance, f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(recorded, list) and isinstance(today, list) and len(recorded) == len(today):
        for number, (old, new) in enumerate(zip(recorded, today, strict=True)):
            yield from _differences(old, new, tolerance, f"{place}[{number}]")
    elif not _is_same(recorded, today, tolerance):
        yield f"{place} was {recorded!r}, and is now {today!r}"


def _is_same(recorded, today, tolerance):
    if isinstance(recorded, float) and type(today) in (int, float):
        return math.isclose(recorded, today, abs_tol=tolerance)
    return type(recorded) is type(today) and recorded == today
