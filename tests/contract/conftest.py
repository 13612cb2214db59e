"""The contract is written once, against a URL, and runs on every host in every mode."""

import pytest

from tests.support import hosts

DEPLOYMENTS = [("embedded", "async"), *((host, mode) for host in ("engine", "serving") for mode in hosts.MODES)]
ALWAYS_WITH_SMOLLM = [("embedded", "async"), ("engine", "async")]


def pytest_generate_tests(metafunc):
    if "server" in metafunc.fixturenames:
        with_smollm = DEPLOYMENTS if metafunc.config.getoption("all_hosts") else ALWAYS_WITH_SMOLLM
        cases = [(*deployment, "smollm") for deployment in with_smollm]
        if not metafunc.definition.get_closest_marker("needs_language"):
            cases += [(*deployment, "tiny_mpt") for deployment in DEPLOYMENTS]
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
