"""The neighbour benchmark's requests, at a small scale. One that is refused or half ignored would measure nothing."""

from contextlib import ExitStack
from functools import cache

import pytest

from benchmarks.neighbours import heavy_requests
from benchmarks.neighbours.__main__ import write_model
from tests.support import hosts

SHARE = 0.001


@pytest.fixture(scope="module")
def server_for(tmp_path_factory):
    @cache
    def start(kind):
        folder = tmp_path_factory.mktemp("model")
        return servers.enter_context(hosts.start("thread", folder, num_threads=1, **write_model(kind, folder)))

    with ExitStack() as servers:
        yield start


@pytest.mark.parametrize("heavy", heavy_requests.HEAVY_REQUESTS, ids=lambda heavy: heavy.name)
def test_each_heavy_request_follows_its_scale_and_is_served(server_for, heavy, monkeypatch):
    monkeypatch.setattr(heavy_requests, "BATCH", 1)
    body = heavy.encode(SHARE)
    assert body != heavy.encode(0.1)
    response = server_for(heavy.model).client.post(
        heavy.path, content=body, headers={"Content-Type": heavy.content_type}
    )
    assert (response.status_code, '"error": {' in response.text) == (200, False), response.text[:500]
    assert ("x-ignored-parameters" in response.headers) == (heavy.name == "Unknown parameters")
