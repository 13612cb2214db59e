"""DJL's workers keep the same adapters, though each call reaches only one."""

import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import pytest
from starlette.testclient import TestClient

from handlers.hosts.djl.lora_journal import AdapterJournal
from handlers.hosts.djl.worker import is_worker
from handlers.hosts.management.adapter_manager import AdapterManager
from handlers.hosts.management.adapter_routes import AdapterRoutes
from handlers.hosts.management.app import create_management_app
from handlers.hosts.uploads import Uploads
from tests.support import driving, hosts
from tests.support.adapters import write_adapter
from utilities.errors import LoadError
from utilities.lora.registry import Adapters, LoadedAdapter

BODY = {"inputs": "My garden is", "adapters": "a"}


@pytest.fixture(autouse=True)
def journal_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def folders(tiny_mpt, tmp_path):
    return [write_adapter(tmp_path / str(seed), tiny_mpt, seed=seed) for seed in range(2)]


class Worker:
    """A service with a journal, as the dispatcher joins them."""

    def __init__(self, model, **options):
        self.service, self.journal = driving.load(model, **options), AdapterJournal({"model_id": str(model)})
        self.adapters = self.service.adapters
        self.journal.follow("model", self.adapters)

    def reply(self):
        self.journal.catch_up()
        (chunk,) = driving.chunks_for(self.service, BODY)
        return chunk.data if chunk.status == 200 else chunk.status


def test_each_worker_follows_the_others_changes(tiny_mpt, folders):
    first, second = Worker(tiny_mpt), Worker(tiny_mpt)
    first.adapters.begin("a", folders[0]).result()
    old = first.reply()
    assert second.reply() == old != 400

    shutil.copytree(folders[1], folders[0], dirs_exist_ok=True)  # new weights in the same folder
    second.adapters.begin("a", folders[0]).result()
    new = second.reply()
    assert first.reply() == new != old

    assert first.adapters.begin("a", folders[0] / "missing").exception()
    assert first.reply() == second.reply() == new
    first.adapters.unregister("a")
    assert second.reply() == 400


def test_a_restarted_worker_does_not_need_a_retired_folder(tiny_mpt, folders):
    options = {"adapters": {"a": str(folders[0])}}
    first = Worker(tiny_mpt, **options)
    assert first.journal.is_empty
    first.adapters.begin("a", folders[1]).result()
    shutil.rmtree(folders[0])
    with pytest.raises(LoadError, match="'a' is refused"):
        Worker(tiny_mpt, **options)
    assert not first.journal.is_empty
    assert Worker(tiny_mpt, **options, strict_adapters=False).reply() == first.reply() != 400


def test_the_management_port_of_an_idle_worker_lists_no_adapter_that_another_removed(tiny_mpt, folders):
    first, second = (Worker(tiny_mpt, adapters={"a": str(folders[0])}) for _ in range(2))
    manager = AdapterManager(second.service)
    manager.catch_up = second.journal.catch_up
    client = TestClient(create_management_app(second.service, AdapterRoutes(manager, Uploads(timeout=5))))
    assert client.get("/v1/models/a").status_code == 200
    first.adapters.unregister("a")
    assert client.get("/v1/models/a").status_code == 404


def without_a_model(before_load=lambda: None):
    """Return a worker's journal and its registry, whose adapters are only their folders' names."""

    def load(folder):
        before_load()
        return LoadedAdapter(None, folder.name.encode())

    journal, adapters = AdapterJournal({}), Adapters(load)
    journal.follow("model", adapters)
    return journal, adapters


def test_a_reader_never_finds_the_journal_missing(tmp_path, monkeypatch):
    (_, writer), (reader, _) = without_a_model(), without_a_model()
    writer.begin("a", tmp_path / "one").result()
    seen = []

    def move_then_read(source, target, move=Path.replace):
        move(source, target)
        seen.append(reader.has("a"))

    monkeypatch.setattr(Path, "rename", move_then_read)
    monkeypatch.setattr(Path, "replace", move_then_read)
    writer.unregister("b")
    assert set(seen) == {True}


def test_a_change_made_while_catching_up_is_not_undone_by_an_older_one(tmp_path, monkeypatch):
    (first_journal, first), (second_journal, second) = without_a_model(), without_a_model()
    first.begin("a", tmp_path / "older").result()
    read, updates = second_journal._read, []
    with ThreadPoolExecutor(1) as pool:

        def read_then_update():
            changes = read()
            monkeypatch.setattr(second_journal, "_read", read)
            updates.append(pool.submit(lambda: second.begin("a", tmp_path / "newer").result()))
            wait(updates, timeout=0.2)  # it gets this far only if nothing holds it back
            return changes

        monkeypatch.setattr(second_journal, "_read", read_then_update)
        second_journal.catch_up()
        updates[0].result()
    first_journal.catch_up()
    second_journal.catch_up()
    assert first.find("a").digest == second.find("a").digest == b"newer"


def test_an_adapter_that_another_worker_removes_while_it_loads_stays_removed(tmp_path):
    removed = threading.Event()
    (first_journal, first), (second_journal, second) = without_a_model(removed.wait), without_a_model()
    loading = first.begin("a", tmp_path / "one")
    second_journal.catch_up()
    second.unregister("a")
    removed.set()
    loading.result()
    first_journal.catch_up()
    second_journal.catch_up()
    assert "a" not in first
    assert "a" not in second


def test_two_of_djls_workers_agree_also_after_a_restart(tiny_mpt, folders):
    hosts.require_djl_serving()
    port = hosts.free_port()
    flags = [f"--adapter=a={folders[0]}", "-ominWorkers=2", "-omaxWorkers=2", f"--management-port={port}"]
    inference = hosts.free_port()
    command = [*hosts.DJL_LLM, "serve", tiny_mpt, "--server=djl", "--port", inference, *flags]
    expected = driving.ask(driving.load(tiny_mpt, adapters={"a": str(folders[1])}), BODY)
    with hosts.running(command, inference, host="serving") as server, ThreadPoolExecutor(4) as pool:
        hosts.wait_until(lambda: server.log.count("Started in") == 2)
        update = f"http://127.0.0.1:{port}/adapters/a/update"
        httpx.post(update, params={"src": str(folders[1])}, trust_env=False).raise_for_status()
        assert list(pool.map(server.ask, [BODY] * 24)) == [expected] * 24
        shutil.rmtree(folders[0])
        workers = [each for each in psutil.Process(server.process.pid).children(True) if is_worker(each.cmdline())]
        workers[0].kill()
        hosts.wait_until(lambda: server.log.count("Started in") == 3)
        hosts.wait_until(lambda: all(reply.is_success for reply in pool.map(server.post, [BODY] * 24)))
        assert list(pool.map(server.ask, [BODY] * 24)) == [expected] * 24
