"""From a conversation with images to the engine's request, against transformers' processors. No model runs here."""

import json
import threading
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from tests.support.images import PROCESSORS, TEMPLATE, add_processor, base64_of, data_url, file_of, noise, user
from utilities.checkpoint.config import IS_TRANSFORMERS_4
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.errors import LoadError, RequestError
from utilities.formats.anthropic import MESSAGES, count_tokens
from utilities.formats.chat import CHAT
from utilities.formats.jumpstart import DIALOGS
from utilities.formats.request import ModelInfo
from utilities.formats.responses import RESPONSES
from utilities.formats.tokenize import tokenize
from utilities.lora.registry import Adapters
from utilities.media import reader
from utilities.media.decoding import ImageFile
from utilities.media.sources import ImageSource
from utilities.serving.request_building import build_requests
from utilities.serving.request_limits import Cost, Limits, check_body
from utilities.settings import Settings
from utilities.text.chat.prompts import ChatPrompts
from utilities.text.chat.templates import PLAIN, ChatTemplate
from utilities.text.tokenizer import Vocabulary

WIDE, TALL, THIN = noise(40, 28), noise(20, 36, seed=1), noise(30, 5, seed=2)
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
# Templates that know calls, and have no place for an image in a result.
WITH_CALLS = TEMPLATE.replace(
    "{{ '</s>",
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}{{ '</s>",
)
ONLY_STRINGS = "{% for message in messages %}{{ message.role + ': ' + message.content + '\n' }}{% endfor %}"


def open_model(folder, model_type="idefics3", template=TEMPLATE, has_tower=True, **options):
    add_processor(folder, model_type, template)
    config = {"model_type": model_type, "text_config": {"model_type": "llama"}, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(config))
    settings = Settings.from_properties({"model_id": folder, **options})
    checkpoint = Checkpoint(folder, with_weights=False)
    tokenizer = load_tokenizer(checkpoint)
    vocabulary = Vocabulary(checkpoint, tokenizer, len(tokenizer))
    images = reader.open_image_reader(checkpoint, vocabulary, settings, has_tower)
    chat_template = ChatTemplate(tokenizer, PLAIN, settings.chat_template)
    prompts = ChatPrompts(chat_template, vocabulary, settings, images.placeholder, images.chat_template)
    return ModelInfo(settings, vocabulary, prompts, Adapters(None), {}, 2048, images)


@pytest.fixture
def model(tmp_path):
    return open_model(tmp_path)


@pytest.fixture
def decoded(monkeypatch):
    """A list that gains each file as it is decoded."""
    files, decode = [], ImageFile.decode
    monkeypatch.setattr(ImageFile, "decode", lambda file: files.append(file) or decode(file))
    return files


def requests_for(model, body, wire_format=CHAT):
    return build_requests(wire_format.parse(body, model, "openai"), model, model.context_length, ())


def request_for(model, *messages, **parameters):
    (request,) = requests_for(model, {"messages": list(messages), **parameters})
    return request


def digests(*images):
    return [ImageFile(file_of(image), 10**4).digest for image in images]


def transformers_processor(folder, model_type, monkeypatch):
    """Return the family's real processor, without its parts for video and audio."""
    family = PROCESSORS[model_type]
    if model_type == ("smolvlm" if IS_TRANSFORMERS_4 else "mistral3"):
        pytest.importorskip("torchvision")
    monkeypatch.setattr(transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    if model_type == "smolvlm":
        monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    name = family["image_processor_type"].removesuffix("Fast")
    image_class = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    edges = family["image"].get("size", {})
    limits = {"min_pixels": edges["shortest_edge"], "max_pixels": edges["longest_edge"]} if "Qwen" in name else {}
    parts = {"image_processor": image_class(**family["image"], **limits), **family.get("config", {})}
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder, config=transformers.PretrainedConfig())
    processor_class = getattr(transformers, family["processor"])
    for absent in {"video_processor", "feature_extractor"} & set(processor_class.__init__.__code__.co_varnames):
        parts[absent] = None
    return processor_class(**parts)


@pytest.mark.parametrize("model_type", PROCESSORS)
def test_the_tokens_and_tensors_are_those_of_transformers_processor(tmp_path, monkeypatch, model_type):
    model = open_model(tmp_path, model_type)
    messages = [user(WIDE, "what is it? "), {"role": "assistant", "content": "a cat"}, user("and ", TALL, THIN, "\n")]
    request = request_for(model, *messages)

    processor = transformers_processor(tmp_path, model_type, monkeypatch)
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert list(request.prompt) == list(processor(text=[text], images=[[WIDE, TALL, THIN]])["input_ids"][0])
    for ours, image in zip(request.images, (WIDE, TALL, THIN), strict=True):
        alone = processor(text=[model.images.placeholder], images=[[image]], return_tensors="pt")
        (token_id,) = {request.prompt[position] for position in ours.positions}
        assert len(ours.positions) == (alone["input_ids"] == token_id).sum()
        assert alone.pop("pixel_attention_mask", torch.ones(1)).all()
        expected = {key: value for key, value in alone.items() if key.startswith(("pixel", "image"))}
        torch.testing.assert_close(dict(ours.inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm", "llava", "gemma3", "mistral3", "qwen3_vl"])
def test_the_rows_of_a_very_low_image_are_not_taken_for_its_colours(tmp_path, model_type):
    model = open_model(tmp_path, model_type)
    for height in (1, 3):
        (image,) = request_for(model, user(Image.new("RGB", (9, height), "red"))).images
        assert len(image.inputs["pixel_values"].unique()) <= 3
        if model_type != "qwen3_vl":  # whose patches are flat
            assert image.inputs["pixel_values"].select(-3, 0).min() > 0


def test_pixtrals_rows_end_in_breaks(tmp_path):  # its processor, above, is there only with torchvision
    model = open_model(tmp_path, "mistral3")
    request = request_for(model, user(noise(24, 16)))
    assert "[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]</s>" in "".join(
        map(model.vocabulary.backend.id_to_token, request.prompt)
    )
    assert request.images[0].inputs["image_sizes"].tolist() == [[16, 24]]


def test_every_format_gives_the_same_request_and_count(model):
    result = user("seen", TALL) | {"role": "tool", "tool_call_id": "a"}
    messages = [user(WIDE, "look"), CALL, result]
    expected = request_for(model, *messages)
    assert [image.digest for image in expected.images] == digests(WIDE, TALL)

    def parts(*given):
        return [
            {"type": "input_text", "text": part}
            if isinstance(part, str)
            else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
            for part in given
        ]

    def block(image):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64_of(image)}}

    items = [
        {"role": "user", "content": parts(WIDE, "look")},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts("seen", TALL)},
    ]
    result_block = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": "seen"}, block(TALL)],
    }
    turns = [
        {"role": "user", "content": [block(WIDE), {"type": "text", "text": "look"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [result_block]},
    ]
    bodies = [(RESPONSES, {"input": items}), (MESSAGES, {"messages": turns}), (DIALOGS, {"inputs": messages})]
    limits = replace(Limits.of(1, 1), body_characters=1000)  # fewer than one image has
    for wire_format, body in bodies:
        check_body(body, limits)
        (request,) = requests_for(model, body, wire_format)
        assert (request.prompt, [image.digest for image in request.images]) == (expected.prompt, digests(WIDE, TALL))
    assert count_tokens({"messages": turns}, model) == {"input_tokens": len(expected.prompt)}
    assert tokenize({"messages": messages}, model)["tokens"] == expected.prompt
    with pytest.raises(RequestError, match="characters outside raw prompts"):
        check_body({"messages": messages[1:], "chat_template_kwargs": messages[0]}, limits)


@pytest.mark.parametrize("template", [TEMPLATE, WITH_CALLS, ONLY_STRINGS], ids=["no calls", "calls", "only strings"])
def test_no_template_loses_an_image_or_moves_it_from_its_text(tmp_path, template):
    model = open_model(tmp_path, "qwen3_vl", template)
    images = [noise(seed=seed) for seed in range(5)]
    messages = [
        user("1", images[0]) | {"role": "system"},
        user("2", images[1]),
        user("3", images[2]) | CALL,
        user("4", images[3]) | {"role": "tool", "tool_call_id": "a"},
        user("5", images[4]),
    ]
    request = request_for(model, *messages)
    assert [image.digest for image in request.images] == digests(*images)
    before = [model.vocabulary.backend.decode(request.prompt[: image.span.start], False) for image in request.images]
    assert [text[-17:] for text in before] == [f"{number}<|vision_start|>" for number in range(1, 6)]


def test_the_processors_template_writes_images_that_the_tokenizers_has_no_place_for(tmp_path):
    processors = "{{ 'its own' }}" + TEMPLATE.replace("PLACEHOLDER", "<image>")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": processors}))

    def prompt(model, *parts):
        return CHAT.parse({"messages": [user(*parts)]}, model, "openai").prompts[0].text

    model = open_model(tmp_path, "llava", ONLY_STRINGS)
    assert prompt(model, WIDE, "a") == "its ownuser:\n<image>a</s>\nassistant:"
    assert prompt(model, "a") == "user: a\n"
    assert prompt(open_model(tmp_path, "llava", chat_template=ONLY_STRINGS), WIDE, "a") == "user: <image>a\n"
    assert prompt(open_model(tmp_path, "llava"), WIDE, "a").startswith("user:\n<image>a")


def test_an_image_that_the_template_drops_is_named(tmp_path):
    model = open_model(tmp_path, template=ONLY_STRINGS.replace("message.content", "(message.content + '')[:60]"))
    with pytest.raises(RequestError, match="leaves out"):
        request_for(model, user(WIDE, TALL, THIN))


def test_a_placeholder_that_a_user_spells_stays_text(tmp_path):
    images_first = TEMPLATE.replace("in message.content %}", "in message.content | sort(attribute='type') %}")
    model = open_model(tmp_path, template=images_first)
    request = request_for(model, user("<image> <global-img> <ima ", WIDE, "ge>"))
    (image,) = request.images
    after = request.prompt[image.span.stop + 1 :]
    assert model.vocabulary.backend.decode(after).replace(" ", "").startswith("<image><global-img><image>")
    assert len(image.positions) == 20


def test_truncation_keeps_an_image_or_drops_it_whole(model):
    message = user(WIDE, "a", TALL, "b")
    whole = request_for(model, message)
    length, (first, second) = len(whole.prompt), whole.images
    kept = request_for(model, message, truncate=length - first.span.stop)
    assert [image.digest for image in kept.images] == [second.digest]
    assert kept.prompt[kept.images[0].span.start :] == whole.prompt[second.span.start :]
    with pytest.raises(RequestError, match=rf"inside image 2\. Keep more, or at most {length - second.span.stop} "):
        request_for(model, message, truncate=length - second.span.start)
    assert request_for(model, message, truncate=length - second.span.stop).images == ()


def test_an_image_is_decoded_once_for_each_caller(model, decoded):
    pixels = request_for(model, user(WIDE, "a")).images[0].inputs["pixel_values"]
    assert request_for(model, user(WIDE, "b")).images[0].inputs["pixel_values"] is pixels
    assert len(decoded) == 1
    request_for(model, user(WIDE, "b"), user="another")
    assert len(decoded) == 2


def test_pixels_that_were_evicted_are_decoded_again_only_if_they_are_read(tmp_path, monkeypatch, decoded):
    monkeypatch.setattr(reader, "CACHED_TENSOR_BYTES", 1)
    model = open_model(tmp_path, "qwen3_vl")
    expected = request_for(model, user(WIDE)).images[0].inputs["pixel_values"]
    inputs = request_for(model, user(WIDE, TALL)).images[0].inputs
    assert (inputs["image_grid_thw"].prod(), len(decoded)) == (len(expected), 2)
    assert (inputs["pixel_values"].equal(expected), len(decoded)) == (True, 3)


def test_requests_share_the_threads_that_decode(tmp_path, monkeypatch):
    model, threads = open_model(tmp_path, num_threads=1), []
    monkeypatch.setattr(ImageFile, "decode", lambda _: threads.append(threading.current_thread()) or WIDE)
    other = threading.Thread(target=request_for, args=[model, user(WIDE)])
    other.start()
    request_for(model, user(TALL))
    other.join()
    assert threads[0] is threads[1]


def test_a_request_keeps_no_pixels_that_the_cache_has_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CACHED_TENSOR_BYTES", 1)
    model = open_model(tmp_path)
    being_read = model.images.read([ImageSource(WIDE), ImageSource(THIN)], b"", "messages")
    image = next(being_read)
    pixels = weakref.ref(image.inputs["pixel_values"])
    assert pixels() is not None
    request_for(model, user(TALL))
    assert pixels() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit_mm_per_prompt": "image=2"}, "the request has 3 images, and option.limit_mm_per_prompt allows 2"),
        ({"max_image_pixels": 1000}, "image 3 has 40 x 28 pixels, and option.max_image_pixels is 1000"),
        ({"max_image_pixels": 1200, "max_request_tokens": 10}, "1990 pixels in all, and the limit is 1280"),
        ({"limit_mm_per_prompt": {"image": 0}}, "option.limit_mm_per_prompt turns images off"),
        ({"has_tower": False}, "Only the text model of this idefics3 checkpoint is served"),
    ],
)
def test_a_refusal_comes_before_any_decoding(tmp_path, decoded, options, message):
    with pytest.raises(RequestError, match=f"^inputs: .*{message}"):
        requests_for(open_model(tmp_path, **options), {"inputs": [[user(THIN, TALL)], [user(WIDE)]]}, DIALOGS)
    assert not decoded


def test_decoding_stops_once_the_images_pass_the_context(model, decoded):
    with pytest.raises(RequestError, match="40 tokens in 2 of its 3 images, and the limit is 30"):
        request_for(replace(model, context_length=30), user(WIDE, TALL, THIN))
    assert len(decoded) == 2


def test_images_count_in_a_requests_cost(tmp_path):
    model = open_model(tmp_path, max_image_pixels=2240, max_request_tokens=1)
    parsed = CHAT.parse({"messages": [user(WIDE)], "max_tokens": 1, "n": 2}, model, "openai")
    cost = Cost(parsed, Limits.of(1, 2048))
    length = len(build_requests(parsed, model, 2048, (), cost)[0].prompt)
    assert cost.share == 0.5
    with pytest.raises(RequestError, match=f"at least {2 * length} prompt tokens"):
        build_requests(parsed, model, 2048, (), Cost(parsed, Limits.of(1, length)))


def test_the_processors_options_are_honoured_or_refused(tmp_path):
    for model_type, options in (("idefics3", {"do_image_splitting": False}), ("qwen3_vl", {"max_pixels": 100})):
        model = open_model(tmp_path, model_type, mm_processor_kwargs=options)
        assert len(request_for(model, user(noise(40, 40))).images[0].positions) == 4
    with pytest.raises(LoadError, match="takes max_pixels, min_pixels, got max_pixel"):
        open_model(tmp_path, "qwen3_vl", mm_processor_kwargs={"max_pixel": 100})
    with pytest.raises(RequestError, match=r"Idefics3ImageProcessor fails .* option\.mm_processor_kwargs"):
        request_for(open_model(tmp_path, mm_processor_kwargs={"size": {"longest_edge": "big"}}), user(WIDE))


def test_a_checkpoint_without_its_processors_config_still_serves_text(model, tmp_path):
    (tmp_path / "preprocessor_config.json").unlink()
    images = reader.open_image_reader(Checkpoint(tmp_path), model.vocabulary, model.settings, has_tower=True)
    assert request_for(replace(model, images=images), user("a")).prompt
    with pytest.raises(RequestError, match=r"needs its preprocessor_config\.json"):
        request_for(replace(model, images=images), user(WIDE))


def test_a_checkpoint_with_a_damaged_processors_config_still_serves_text(model, tmp_path, caplog):
    (tmp_path / "processor_config.json").write_text("{")
    images = reader.open_image_reader(Checkpoint(tmp_path), model.vocabulary, model.settings, has_tower=True)
    assert "cannot be read" in images.reason
    assert "processor_config.json" in caplog.text


def test_low_detail_is_reported_as_ignored(model):
    for detail, ignored in (("low", ["detail"]), ("high", [])):
        part = {"type": "image_url", "image_url": {"url": data_url(WIDE), "detail": detail}}
        assert CHAT.parse({"messages": [{"role": "user", "content": [part]}]}, model, "openai").ignored == ignored
