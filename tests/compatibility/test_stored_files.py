"""What a release wrote opens today: its packages, its int4 weights, its merged checkpoint and its half-finished map."""

import hashlib
import json
import runpy
import shutil
import sys

import javaproperties
import pytest
import torch
from safetensors.torch import load_file

from tests.compatibility import asking
from tests.compatibility.recordings import (
    FROZEN,
    HERE,
    INPUTS,
    TOLERANCE,
    assert_kept,
    each_release,
    each_release_with,
    read,
    with_paths,
    write,
)
from tests.support import hosts

DJL_HOOKS = ["handle", "register_adapter", "update_adapter", "unregister_adapter"]
HOOKS = {
    "djl": ("model.py", DJL_HOOKS),
    "djl-cpu": ("model.py", DJL_HOOKS),
    "jumpstart": ("model.py", DJL_HOOKS),
    "sagemaker-hf": ("code/inference.py", ["model_fn", "input_fn", "predict_fn", "output_fn"]),
}
MODEL_FILES = {file.name: file for file in [*INPUTS.glob("checkpoint/*"), *INPUTS.glob("adapter/*")]}

each_package = pytest.mark.parametrize(
    ("release", "target"),
    [
        pytest.param(file.parents[1], file.stem, id=f"{file.parents[1].name}-{file.stem}")
        for file in sorted(HERE.glob("*/packages/*.json"))
    ],
)


def rebuild_package(release, target, folder):
    """Unpack a release's package, without its copy of the code. The manifest says where the model's files go."""
    shutil.copytree(release / "packages" / target, folder)
    for file in list(folder.rglob(f"*.py{FROZEN}")):
        file.rename(file.with_suffix(""))
    for name, entry in read(folder / "manifest.json")["files"].items():
        if source := model_file(name):
            assert_kept(entry, entry_of(source))  # or else `inputs` has changed
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)
    return folder


def model_file(name):
    return MODEL_FILES.get(name.rpartition("/")[2])


def entry_of(file):
    return {"bytes": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}


def properties_in(package):
    return javaproperties.loads((package / "serving.properties").read_text())


def assert_same_part(recorded, today):
    tensors = load_file(today)
    for name, tensor in load_file(recorded).items():
        torch.testing.assert_close(tensors[name], tensor, atol=TOLERANCE, rtol=TOLERANCE)


@each_release
def test_a_package_is_served_with_its_options_and_its_adapter(release, tmp_path):
    """The other targets are left to the quicker tests below."""
    with hosts.start("embedded", rebuild_package(release, "djl", tmp_path / "package"), device_id=-1) as server:
        for each in read(release / "packages/djl.json")["requests"]:
            assert_kept(each["answer"], asking.ask_server(server, **each["question"]))


@each_package
def test_a_package_generates_with_its_options(release, target, tmp_path):
    package = rebuild_package(release, target, tmp_path / "package")
    recorded = read(release / f"packages/{target}.json")["generate"]
    assert_kept(recorded["answer"], asking.ask_generate(**recorded["question"], model=package))


@each_release
def test_the_toolkit_loads_its_package_with_its_options_and_its_adapter(release, tmp_path):
    package = rebuild_package(release, "sagemaker-hf", tmp_path / "package")
    for each in read(release / "packages/sagemaker-hf.json")["requests"]:
        assert_kept(each["answer"]["body"], asking.ask_toolkit(each["question"]["body"], folder=package))


@each_package
def test_a_packages_entry_point_finds_its_hooks(release, target, tmp_path, monkeypatch):
    entry_point, hooks = HOOKS[target]
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        names = runpy.run_path(str(rebuild_package(release, target, tmp_path / "package") / entry_point))
    finally:
        sys.modules.pop("inference", None)  # JumpStart's model.py imports it
    assert all(callable(names[hook]) for hook in hooks)


@each_release
@pytest.mark.parametrize("target", ["djl", "jumpstart"])  # the others fetch wheels
def test_packaging_a_package_again_keeps_its_manifest_and_its_options(release, target, tmp_path):
    old, new = rebuild_package(release, target, tmp_path / "old"), tmp_path / "new"
    printed = asking.run("package", old, new, "--target", target, "--json")
    recorded, manifest = read(old / "manifest.json"), read(new / "manifest.json")
    assert json.loads(printed) == manifest

    # The code has changed, so of its files only the entry points and the properties must be there, with any content.
    files = {
        name: entry if model_file(name) else {} for name, entry in recorded["files"].items() if (old / name).exists()
    }
    assert_kept(recorded | {"files": files}, manifest)
    written = [file for file in new.rglob("*") if file.is_file() and file != new / "manifest.json"]
    assert_kept({file.relative_to(new).as_posix(): entry_of(file) for file in written}, manifest["files"])
    options = read(release / f"packages/{target}.json")["options"]
    assert_kept({f"option.{name}": value for name, value in options.items()}, properties_in(new))


@each_release_with("int4")
def test_an_int4_package_answers_as_it_did(release):
    for each in read(release / "int4.json"):
        assert_kept(each["answer"], asking.ask_toolkit(**each["question"], folder=release / "int4"))


@each_release_with("merged")
def test_a_merged_checkpoint_answers_as_it_did_and_as_one_merged_today_does(release, tmp_path):
    asking.run("merge", INPUTS / "adapter", tmp_path / "merged", "--base", INPUTS / "checkpoint")
    recorded = read(release / "merged.json")
    for folder in (release / "merged", tmp_path / "merged"):
        assert_kept(recorded["answer"], asking.ask_toolkit(**recorded["question"], folder=folder))


@each_release_with("map")
def test_a_half_finished_map_is_resumed(release, tmp_path):
    out, finished = shutil.copytree(release / "map/unfinished", tmp_path / "out"), release / "map/finished"
    description = with_paths(read(out / "map.json"))
    write(out / "map.json", description)
    done = {part: (part.read_bytes(), part.stat().st_mtime_ns) for part in out.glob("part-*")}
    assert 0 < len(done) < len(description["parts"])

    flags = read(release / "map/flags.json")
    printed = asking.run("map", INPUTS / "checkpoint", INPUTS / "texts.txt", out, *flags, "--json")

    assert {part: (part.read_bytes(), part.stat().st_mtime_ns) for part in done} == done
    assert_kept(description, read(out / "map.json"))
    assert_kept(description, json.loads(printed))
    for part in description["parts"]:
        assert_same_part(finished / part, out / part)
