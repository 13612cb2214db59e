from benchmarks.host_cost.__main__ import start_worker


def test_a_baseline_runs_its_own_worker_on_its_own_modules(tmp_path):
    (tmp_path / "module_that_has_moved.py").write_text("RATE = 7")
    worker = tmp_path / "benchmarks/host_cost/worker.py"
    worker.parent.mkdir(parents=True)
    worker.write_text("from module_that_has_moved import RATE\ninput()\nprint(RATE)")
    with start_worker(tmp_path, "a model") as baseline:
        assert baseline.measure("greedy") == 7
