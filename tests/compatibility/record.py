"""Record what this checkout writes and answers: `python -m tests.compatibility.record NAME`."""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import handlers
from tests.compatibility import asking, questions, surface
from tests.compatibility.recordings import FROZEN, HERE, INPUTS, PLACEHOLDER, is_recorded, read, write
from tests.support import hosts

TARGETS = {
    "djl": ["serving.properties", "model.py"],
    "jumpstart": ["serving.properties", "model.py", "code/inference.py"],
    "djl-cpu": ["serving.properties", "model.py", "requirements.txt"],  # packaging for it fetches wheels with pip
    "sagemaker-hf": ["code/serving.properties", "code/inference.py"],  # and so does this
}
CODE_FOLDERS = {"handlers", "utilities", "requirements", "wheels"}


def record_answers(folder):
    """Keep the exchanges that add something to the earlier recordings."""
    with asking.start_server() as server:
        for file, ask, asked in [
            ("requests.jsonl", partial(asking.ask_server, server), questions.REQUESTS),
            ("configured.jsonl", asking.ask_configured, questions.CONFIGURED_REQUESTS),
            ("scripts.jsonl", asking.ask_script, questions.SCRIPT_CALLS),
            ("llm.jsonl", asking.ask_llm, questions.LLM_CALLS),
            ("toolkit.jsonl", asking.ask_toolkit, questions.TOOLKIT_CALLS),
            ("generate.jsonl", asking.ask_generate, questions.GENERATE_RUNS),
        ]:
            exchanges = [{"name": name, **exchange(ask, question)} for name, question in asked.items()]
            if new := [each for each in exchanges if not is_recorded(each, file)]:
                write(folder / file, new)
        write(folder / "metrics.json", surface.metrics_of(server))


def record_package(folder, target, scratch):
    """Keep the manifest, the properties and the entry points. The rest is in `inputs`, or is the release's code."""
    package, options = scratch / target, [f"--option={key}={value}" for key, value in questions.PACKAGE_OPTIONS.items()]
    adapter = f"--adapter=blue={INPUTS / 'adapter'}"
    asking.run("package", INPUTS / "checkpoint", package, f"--target={target}", adapter, *options)
    keep_files(package, folder, TARGETS[target])
    with hosts.start("embedded", package, device_id=-1) as server:
        requests = [exchange(partial(asking.ask_server, server), each) for each in questions.PACKAGE_REQUESTS]
    generate = exchange(partial(asking.ask_generate, model=package), questions.PACKAGE_GENERATE)
    expected = {"options": questions.PACKAGE_OPTIONS, "requests": requests, "generate": generate}
    write(folder.with_suffix(".json"), expected)


def record_int4(folder, scratch):
    """Keep a quantized package with its weights, which `inputs` does not have."""
    package, target = scratch / "int4", "sagemaker-hf"
    asking.run("package", INPUTS / "checkpoint", package, f"--target={target}", "--option=quantize=int4")
    keep_files(package, folder / "int4", [*TARGETS[target], *(file.name for file in package.glob("*.*"))])
    ask = partial(asking.ask_toolkit, folder=package)
    write(folder / "int4.json", [exchange(ask, each) for each in questions.INT4_CALLS])


def keep_files(package, folder, names):
    """Copy these files of a package, and its manifest without the entries of our code and of the wheels."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(package / name, folder / name.replace(".py", f".py{FROZEN}"))
    manifest = read(package / "manifest.json")
    files = {name: entry for name, entry in manifest["files"].items() if not CODE_FOLDERS & set(Path(name).parts)}
    write(folder / "manifest.json", manifest | {"files": files})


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


def drop_repeated(folder):
    """Remove a merged checkpoint or a map that an earlier release wrote to the same bytes."""
    for name in ("merged", "map"):
        if contents_of(folder / name) in map(contents_of, HERE.glob(f"*/{name}")):
            shutil.rmtree(folder / name)
            (folder / f"{name}.json").unlink(missing_ok=True)


def contents_of(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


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
        record_int4(draft, Path(scratch))
        record_merge(draft)
        record_map(draft / "map")
        drop_repeated(draft)
        record_surface(draft)
        shutil.copytree(draft, HERE / name)  # which refuses to replace a release's folder


if __name__ == "__main__":
    main(*sys.argv[1:])
