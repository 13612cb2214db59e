"""The real SmolVLM, from a request's bytes to its text. Each image is one tile."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support import hosts
from tests.support.images import user
from utilities.loading.model_source import locate
from utilities.settings import Settings

MODEL, REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
QUESTION, NEW_TOKENS = "What colour is the circle?", 8
COLOURS = ("red", "blue")


def circle(colour):
    image = Image.new("RGB", (160, 120), "white")
    ImageDraw.Draw(image).ellipse((40, 20, 120, 100), fill=colour)
    return image


@pytest.fixture(scope="module")
def smolvlm():
    return locate(Settings(model_id=MODEL, revision=REVISION))


@pytest.fixture(scope="module")
def expected(smolvlm):
    """transformers' greedy reply about each circle, in fp32."""
    processor = AutoProcessor.from_pretrained(smolvlm)
    model = AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt, replies = processor.apply_chat_template(messages, add_generation_prompt=True), {}
    for colour in COLOURS:
        inputs = processor(text=prompt, images=[circle(colour)], do_image_splitting=False, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, inputs["input_ids"].shape[1] :]
        replies[colour] = processor.decode(tokens, skip_special_tokens=True).lstrip()  # as a chat reply is
        assert colour in replies[colour].lower()
    return replies


@pytest.mark.parametrize("host", ["thread", "engine", pytest.param("serving", marks=pytest.mark.variation)])
def test_it_replies_as_transformers_does_and_shares_pages_only_with_the_same_image(smolvlm, expected, cpp, host):
    with hosts.start(host, smolvlm, dtype="fp32", mm_processor_kwargs='{"do_image_splitting":false}') as server:
        for colour, cached_tokens in [("red", 0), ("blue", 0), ("red", 64)]:
            body = {"messages": [user(circle(colour), QUESTION)], "max_tokens": NEW_TOKENS, "temperature": 0}
            reply = server.ask(body)
            assert reply["choices"][0]["message"]["content"] == expected[colour]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached_tokens
