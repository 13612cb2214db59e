"""Images through each way in, and through what is made of a checkpoint. tests/utilities/media has the details."""

import logging

import peft
import pytest

from handlers import LLM
from tests.support.driving import ask, chunks_for, load
from tests.support.images import base64_of, file_of, noise, save_vision_model, user
from tests.support.saving import load_model
from tests.support.tools import ROOT, djl_llm
from utilities.errors import LoadError

PHOTO, OTHER = noise(), noise(seed=1)
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def service(folder):
    return load(folder, log_prompts=True)


def choice(service, *messages):
    return ask(service, {"messages": list(messages), "logprobs": True, **GREEDY})["choices"][0]


def test_llm_takes_a_path_bytes_or_a_pillow_image(folder, service, tmp_path):
    expected = choice(service, user(PHOTO))["logprobs"]
    assert expected != choice(service, user(OTHER))["logprobs"]
    PHOTO.save(tmp_path / "photo.png")
    llm = LLM(folder, device_id=-1)
    for image in (tmp_path / "photo.png", file_of(PHOTO), PHOTO):
        message = {"role": "user", "content": [{"type": "image", "image": image}]}
        assert llm.chat([message], logprobs=True, **GREEDY).logprobs == expected
    with pytest.raises(ValueError, match="image 1 cannot be read from"):
        llm.chat([{"role": "user", "content": [{"type": "image", "path": tmp_path / "missing.png"}]}])


def test_the_chat_command_keeps_an_image_in_its_history(folder, service, tmp_path):
    PHOTO.save(tmp_path / "my photo.png")
    first = choice(service, user(PHOTO, "what"))["message"]["content"]
    second = choice(service, user(PHOTO, "what"), {"role": "assistant", "content": first}, user("why"))
    assert first != choice(service, user("what"))["message"]["content"]
    typed = f"/image '{tmp_path}/my photo.png'\nwhat\nwhy"
    printed = djl_llm("chat", folder, "--max-new-tokens=6", stdin=typed).stdout
    assert printed.split() == f"{first}\n{second['message']['content']}".split()
    with pytest.raises(LoadError, match="/image: should name a file"):
        djl_llm("chat", folder, stdin="/image missing.png")


def test_the_log_has_a_placeholder_for_an_image(service, caplog):
    caplog.set_level(logging.INFO)
    choice(service, user(PHOTO, "what"))
    assert "<image>what" in caplog.text
    assert base64_of(PHOTO)[:20] not in caplog.text


def test_a_quantized_package_and_a_merged_checkpoint_take_images(folder, service, tmp_path, monkeypatch):
    monkeypatch.setattr("handlers.packaging.contents._code_files", dict)  # which builds every processor's kernels
    djl_llm("package", folder, tmp_path / "package", "-oquantize=int8")
    expected = choice(load(folder, quantize="int8"), user(PHOTO))
    assert choice(load(tmp_path / "package/checkpoint", quantize="int8"), user(PHOTO)) == expected

    changes_nothing = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(load_model(folder), changes_nothing).save_pretrained(tmp_path / "adapter")
    djl_llm("merge", tmp_path / "adapter", tmp_path / "merged", "--base", folder)
    assert choice(load(tmp_path / "merged"), user(PHOTO)) == choice(service, user(PHOTO))


def test_a_model_that_takes_no_images_says_why(folder, mpt_service):
    for service, reason in (
        (mpt_service, "This model takes only text"),
        (load(ROOT / "tests/gguf_files/gemma3.gguf"), "A GGUF model takes only text"),
        (load(folder, device_map="sequential"), "Only the text model of this llava checkpoint is served"),
    ):
        (chunk,) = chunks_for(service, {"messages": [user(PHOTO)]})
        assert chunk.status == 400
        assert f"messages: should have no image. {reason}" in chunk.data
