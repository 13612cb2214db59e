"""The contract is written once, against a URL.

All of it runs on the embedded server. The tests marked `on_every_host` depend on how a host carries a request or a
reply, so they run under DJL too, in each of its modes. `--all-hosts` runs everything everywhere, with both models.
"""

import pytest

from tests.support import hosts

EMBEDDED = ("embedded", "async")
DEPLOYMENTS = [EMBEDDED, *((host, mode) for host in ("engine", "serving") for mode in hosts.MODES)]


def pytest_generate_tests(metafunc):
    if "server" in metafunc.fixturenames:
        is_marked = metafunc.definition.get_closest_marker
        models = ["smollm"] if is_marked("needs_language") else ["tiny_mpt", "smollm"]
        if metafunc.config.getoption("all_hosts"):
            cases = [(*deployment, model) for model in models for deployment in DEPLOYMENTS]
        else:
            deployments = DEPLOYMENTS if is_marked("on_every_host") else [EMBEDDED]
            cases = [(*deployment, models[0]) for deployment in deployments]
        metafunc.parametrize("server", cases, indirect=True, scope="package", ids="-".join)


@pytest.fixture(scope="package")
def server(request):
    host, mode, model = request.param
    with hosts.start(host, request.getfixturevalue(model), mode, max_model_len=1024) as started:
        yield started


@pytest.fixture
def reference(request):
    """The same model in this process, where other tests compare it with transformers."""
    model = request.node.callspec.params["server"][-1]
    return request.getfixturevalue({"smollm": "smollm_service", "tiny_mpt": "mpt_service"}[model])
