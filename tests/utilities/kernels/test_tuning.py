"""A table of tiles can only choose among a launcher's own candidates."""

from dataclasses import dataclass

import pytest

from utilities.kernels.gpu import tuning
from utilities.kernels.gpu.gpu_info import INTERPRETER

pytest.importorskip("triton")


@dataclass(frozen=True)
class Tile:
    rows: int


def chosen(problem="small"):
    return tuning.choose_tile(problem, Tile(16), (Tile(rows) for rows in (32, 16, 64)), INTERPRETER).rows


def write(folder, **rows):
    return tuning.write_table(folder, INTERPRETER, {repr(name): repr(Tile(each)) for name, each in rows.items()})


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "SHIPPED_TABLES", tmp_path / "shipped")
    monkeypatch.setenv("DJL_LLM_TILES", str(tmp_path))


def test_the_users_table_is_laid_over_the_shipped_one(tmp_path):
    write(tmp_path / "shipped", small=32, large=32)
    write(tmp_path, small=64, stale=48)
    assert [chosen(problem) for problem in ("small", "large", "stale", "other")] == [64, 32, 16, 16]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[:20], "JSONDecodeError"),
        (lambda text: "[]", "TypeError"),
        (lambda text: text.replace('"triton": "', '"triton": "0.'), "measured with Triton 0."),
    ],
)
def test_a_table_that_cannot_be_used_is_reported_once(tmp_path, caplog, damage, reason):
    table = write(tmp_path, small=64)
    table.write_text(damage(table.read_text()))
    assert (chosen(), chosen()) == (16, 16)
    assert caplog.text.count(reason) == 1


def test_a_trial_ignores_the_table_and_lists_the_candidates(tmp_path):
    write(tmp_path, small=64)
    with tuning.trying({"large": Tile(32)}) as trial:
        assert (chosen(), chosen("large")) == (16, 32)
    assert trial.posed["small"] == [Tile(16), Tile(32), Tile(64)]
    assert chosen() == 64
