"""Record what this checkout writes and answers: `python -m tests.compatibility.record NAME`."""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import handlers
from tests.compatibility import asking, questions, surface
from tests.compatibility.recordings import FROZEN, HERE, INPUTS, PLACEHOLDER, read, write
from tests.support import hosts

TARGETS = {
    "djl": ["serving.properties", "model.py"],
    "jumpstart": ["serving.properties", "model.py", "code/inference.py"],
    "sagemaker-hf": ["code/serving.properties", "code/inference.py"],  # packaging for it fetches wheels with pip
}


def record_answers(folder):
    with asking.start_server() as server:
        for file, ask, asked in [
            ("requests.jsonl", partial(asking.ask_server, server), questions.REQUESTS),
            ("llm.jsonl", asking.ask_llm, questions.LLM_CALLS),
            ("toolkit.jsonl", asking.ask_toolkit, questions.TOOLKIT_CALLS),
            ("generate.jsonl", asking.ask_generate, questions.GENERATE_RUNS),
        ]:
            write(folder / file, [{"name": name, **exchange(ask, question)} for name, question in asked.items()])
        write(folder / "metrics.json", surface.metrics_of(server))


def record_package(folder, target, scratch):
    """Keep the manifest, the properties and the entry points. The rest is in `inputs`, or is the release's code."""
    package, options = scratch / target, [f"--option={key}={value}" for key, value in questions.PACKAGE_OPTIONS.items()]
    adapter = f"--adapter=blue={INPUTS / 'adapter'}"
    asking.run("package", INPUTS / "checkpoint", package, f"--target={target}", adapter, *options)
    for name in ["manifest.json", *TARGETS[target]]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(package / name, folder / name.replace(".py", f".py{FROZEN}"))
    with hosts.start("embedded", package, device_id=-1) as server:
        requests = [exchange(partial(asking.ask_server, server), each) for each in questions.PACKAGE_REQUESTS]
    generate = exchange(partial(asking.ask_generate, model=package), questions.PACKAGE_GENERATE)
    expected = {"options": questions.PACKAGE_OPTIONS, "requests": requests, "generate": generate}
    write(folder.with_suffix(".json"), expected)


def record_merge(folder):
    merged = folder / "merged"
    asking.run("merge", INPUTS / "adapter", merged, "--base", INPUTS / "checkpoint")
    write(folder / "merged.json", exchange(partial(asking.ask_toolkit, folder=merged), questions.MERGED_CALL))


def record_map(folder):
    """Keep a whole run, and what a kill after its first part would have left."""
    finished, unfinished = folder / "finished", folder / "unfinished"
    asking.run("map", INPUTS / "checkpoint", INPUTS / "texts.txt", finished, *questions.MAP_FLAGS)
    description = read(finished / "map.json")
    write(finished / "map.json", description | {"model": f"{PLACEHOLDER}/checkpoint"})
    shutil.copytree(finished, unfinished, ignore=shutil.ignore_patterns(*description["parts"][1:]))
    write(folder / "flags.json", questions.MAP_FLAGS)


def record_surface(folder):
    described = {
        "names": {name: surface.signature_of(name) for name in questions.PUBLIC_NAMES},
        "commands": surface.commands(),
        "option_defaults": surface.option_defaults(),
        "option_words": surface.option_words(),
    }
    write(folder / "surface.json", described)


def exchange(ask, question):
    return {"question": question, "answer": ask(**question)}


def main(name):
    assert Path(handlers.__file__).parents[1] == HERE.parents[1], f"another checkout is imported: {handlers.__file__}"
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        record_answers(draft)
        for target in TARGETS:
            record_package(draft / "packages" / target, target, Path(scratch))
        record_merge(draft)
        record_map(draft / "map")
        record_surface(draft)
        shutil.copytree(draft, HERE / name)  # which refuses to replace a release's folder


if __name__ == "__main__":
    main(*sys.argv[1:])
