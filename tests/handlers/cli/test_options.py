"""serving.properties as people save it, read by us and by DJL."""

import json

import pytest

from handlers.cli.options import gather_properties
from handlers.hosts.djl.properties import repair_encoding
from handlers.hosts.model_directory import write_model_directory
from tests.support import hosts
from tests.support.checkpoints import write_mpt
from utilities.errors import LoadError

SAVED = "option.served_model_name = modèle 🦊\r\n\r\n# née\r\noption.max_model_len=99 \r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folders_own_options_count_unless_overridden(tmp_path, encoding):
    (write_mpt(tmp_path) / "serving.properties").write_bytes(SAVED.encode(encoding))
    properties = gather_properties(str(tmp_path), ["dtype=fp32"])
    assert (properties["served_model_name"], properties["max_model_len"]) == ("modèle 🦊", "99")
    assert gather_properties(str(tmp_path), ["max_model_len=50"])["max_model_len"] == "50"


def test_they_cannot_make_us_run_code(tmp_path, caplog):
    risky = {"trust_remote_code": "true", "formatters": "x.py", "entryPoint": "x.py", "pythonExecutable": "./x"}
    risky["model_dir"] = "."  # whose model.py would be imported
    (write_mpt(tmp_path) / "serving.properties").write_text("".join(f"option.{key}={risky[key]}\n" for key in risky))
    assert not risky.keys() & gather_properties(str(tmp_path), [])
    assert ", ".join(risky) in caplog.text


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_djl_reads_a_mark_crlf_and_accents_the_same(tmp_path, host):
    folder, model = tmp_path / "djl", write_mpt(tmp_path / "modèle")
    write_model_directory(folder, {})
    text = (folder / "serving.properties").read_text().replace("\n", "\r\n") + SAVED + f"option.model_id={model}"
    (folder / "serving.properties").write_bytes(text.encode("utf-8-sig"))
    with hosts.start_on_directory(host, folder, {}) as server:
        assert server.ask({"prompt": "a"})["model"] == "modèle 🦊"
        assert "limit is 99" in server.post({"inputs": "z" * 200}).text
        assert "no effect" not in server.log


def test_under_djl_a_mark_that_hides_a_key_is_named_as_the_cause(tmp_path):
    (tmp_path / "serving.properties").write_bytes(SAVED.encode("utf-8-sig"))
    with pytest.raises(LoadError, match="byte order mark"):
        repair_encoding({"model_dir": str(tmp_path)})


def test_a_model_directory_may_point_at_its_weights_and_hold_adapters(tmp_path):
    write_model_directory(tmp_path / "djl", {"checkpoint": "weights"})
    write_mpt(tmp_path / "djl/weights")
    (tmp_path / "djl/adapters/mine").mkdir(parents=True)
    properties = gather_properties(str(tmp_path / "djl"), [])
    assert properties["model_id"] == str(tmp_path / "djl/weights")
    assert json.loads(properties["adapters"]) == {"mine": str(tmp_path / "djl/adapters/mine")}
