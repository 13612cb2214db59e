"""The helpers for JumpStart scripts. The oracle for a script's replies is the service's own path."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, MaxTimeCriteria

import handlers
from tests.support import driving, hosts, tokenizers
from tests.support.checkpoints import llama_config, write_model, write_mpt
from tests.support.runners import ObservedRunner
from tests.support.tools import ROOT, variation
from utilities import (
    add_stopping_criteria_to_model_kwargs,
    format_djl_output,
    generate_text,
    get_torch_dtype_from_str,
    model_output_to_batch_output,
    process_input,
)

DAYS, GARDEN = "Monday, Tuesday,", "My garden is a"


class Script:
    initialized = True

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer

    @format_djl_output
    def inference(self, inputs):
        prompts, kwargs = process_input(inputs, input_data_as_list=False)
        kwargs = add_stopping_criteria_to_model_kwargs(kwargs, self.tokenizer)
        return model_output_to_batch_output(generate_text(self.model, self.tokenizer, prompts, kwargs), kwargs)


@pytest.fixture
def make_input(djl_python):
    def make(body, **properties):
        inputs = djl_python.Input()
        inputs.properties.update(properties)
        inputs.content.add("data", (body if isinstance(body, str) else json.dumps(body)).encode())
        return inputs

    return make


@pytest.fixture(scope="module")
def engine_model(gpt2):
    return handlers.load_model({"model_id": gpt2, "dtype": "fp32", "device_id": -1})


@pytest.fixture(scope="module", params=["engine", "transformers"])
def script(request, gpt2, engine_model):
    if request.param == "engine":
        return Script(engine_model, engine_model.tokenizer)
    return Script(AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2))


def reply_of(output):
    return json.loads(output.content.value_at(0))


@pytest.mark.parametrize(
    "body",
    [
        {"text_inputs": [DAYS, GARDEN], "max_new_tokens": 8, "stopping_criteria": ["nesd", "Tuesday"]},
        {"text_inputs": [DAYS, "A", GARDEN], "max_length": 7, "return_full_text": True},
        {
            "text_inputs": [DAYS, GARDEN],
            "max_new_tokens": 4,
            "num_return_sequences": 2,
            "do_sample": False,
            "top_p": 0.5,
        },
        {"text_inputs": DAYS, "max_tokens": 6, "temperature": 0, "stop": ", Thu", "include_stop_str_in_output": False},
    ],
)
def test_a_script_answers_as_the_service_does(script, engine_model, make_input, body):
    assert reply_of(script.inference(make_input(body))) == driving.ask(engine_model, body)


def test_a_seed_repeats_a_sample_and_ends_with_its_request(script, make_input):
    body = {"text_inputs": GARDEN, "max_new_tokens": 6, "temperature": 2.0}
    first, again, other = (reply_of(script.inference(make_input(body | {"seed": seed}))) for seed in (1, 1, 2))
    assert first == again != other
    unseeded = {"temperature": 2.0, "max_length": 9}
    assert len({generate_text(script.model, script.tokenizer, GARDEN, unseeded)[0] for _ in "ab"}) == 2


def test_a_seeded_request_that_generates_twice_gets_two_samples(script, make_input):
    @format_djl_output
    def generate_twice(inputs):
        prompt, kwargs = process_input(inputs)
        return [generate_text(script.model, script.tokenizer, prompt, kwargs) for _ in range(2)]

    body = {"text_inputs": GARDEN, "max_new_tokens": 6, "temperature": 2.0, "seed": 1, "stream": False}
    first, second = reply_of(generate_twice(make_input(body)))
    assert first != second
    assert reply_of(generate_twice(inputs=make_input(body))) == [first, second]


def test_a_generation_config_cannot_give_one_prompt_anothers_text(gpt2):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2)
    model.generation_config.update(num_beams=2, num_return_sequences=2, max_new_tokens=3)
    alone = [generate_text(model, tokenizer, prompt, {})[0] for prompt in (DAYS, GARDEN)]
    assert generate_text(model, tokenizer, [DAYS, GARDEN], {}) == alone


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"inputs": DAYS}, "text_inputs: is missing"),
        ({"text_inputs": [1]}, "text_inputs: should be a string"),
        ({"text_inputs": DAYS, "top_p": 7}, "top_p: should be less than or equal to 1"),
        ({"text_inputs": DAYS, "novel": 1}, "Unknown keys ['novel']"),
        ({"text_inputs": DAYS, "max_length": 2}, "max_length is 2, which counts the prompt"),
        ({"text_inputs": " cat" * 1100}, "the limit is 1024"),
        ({"text_inputs": DAYS, "adapters": "nope"}, "adapter"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_request_gets_djls_error_and_says_why(script, make_input, body, complaint):
    output = script.inference(make_input(body))
    assert (output.code, reply_of(output)["code"]) == (424, 424)
    assert complaint in reply_of(output)["error"]


def test_a_script_may_add_transformers_own_arguments(script):
    (comma,) = script.tokenizer.encode(",")
    kwargs = {"eos_token_id": comma, "pad_token_id": comma, "use_cache": True}
    assert generate_text(script.model, script.tokenizer, DAYS, kwargs) == [" Wednesday"]


def test_our_engine_refuses_an_argument_that_it_would_have_to_ignore(engine_model):
    for kwargs in ({"stopping_criteria": [MaxTimeCriteria(1)]}, {"logits_processor": [print]}):
        with pytest.raises(ValueError, match=next(iter(kwargs))):
            generate_text(engine_model, None, DAYS, kwargs)


def test_the_criterion_stops_each_row_alone_in_a_scripts_own_call_to_generate(gpt2):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(gpt2), AutoTokenizer.from_pretrained(gpt2)
    kwargs = add_stopping_criteria_to_model_kwargs({"stopping_criteria": ["Thursday", "Tuesday"]}, tokenizer)
    prompts = tokenizer([DAYS, GARDEN], return_tensors="pt")
    for _ in range(2):
        days, garden = model.generate(**prompts, **kwargs, max_new_tokens=6, pad_token_id=tokenizer.eos_token_id)
        assert tokenizer.decode(days, skip_special_tokens=True) == f"{DAYS} Wednesday, Thursday"
        assert tokenizer.eos_token_id not in garden


def test_a_sentencepiece_model_keeps_the_space_before_its_first_token(tmp_path):
    write_model(tmp_path, llama_config(), tokenizer=tokenizers.sentencepiece)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), driving.load(tmp_path).tokenizer
    kwargs = {"max_new_tokens": 2, "prefix_allowed_tokens_fn": lambda *_: [tokenizer.convert_tokens_to_ids("▁a")]}
    assert generate_text(model, tokenizer, "say", kwargs) == [" a a"]
    assert generate_text(model, tokenizer, "say", kwargs | {"stopping_criteria": " a"}) == [" a"]


def test_a_transformers_model_may_have_an_encoder(flan_t5):
    prompts, kwargs = ["Translate to German: My garden is green.", "Monday"], {"max_new_tokens": 6}
    ours = handlers.load_model({"model_id": flan_t5, "dtype": "fp32", "device_id": -1})
    theirs = AutoModelForSeq2SeqLM.from_pretrained(flan_t5)
    assert generate_text(theirs, ours.tokenizer, prompts, kwargs) == generate_text(ours, None, prompts, kwargs)


def test_process_input_has_jumpstarts_forms(make_input):
    assert process_input(make_input("Hi", **{"Content-Type": "application/x-text"})) == ("Hi", {})
    flat = make_input({"text_inputs": "Hi", "max_length": 9, "seed": 1, "stopping_criteria": ["a"]})
    assert process_input(flat, input_data_as_list=True) == (["Hi"], {"max_length": 9, "stopping_criteria": ["a"]})
    dialogs = [[{"role": "user", "content": "Hi"}]]
    nested = make_input({"inputs": dialogs, "parameters": {"top_p": 0.5}})
    assert process_input(nested, use_parameters_key=True) == (dialogs, {"top_p": 0.5})
    with pytest.raises(ValueError, match="stream: the body should have only"):
        process_input(make_input({"inputs": "Hi", "stream": True}), use_parameters_key=True)


def test_dtypes_have_djls_names():
    names = [None, "auto", "fp32", "FP16", "bf16", "int8"]
    expected = [None, "auto", torch.float32, torch.float16, torch.bfloat16, torch.int8]
    assert list(map(get_torch_dtype_from_str, names)) == expected
    with pytest.raises(ValueError, match="fp7"):
        get_torch_dtype_from_str("fp7")


def test_requests_share_batches_but_never_run_the_scripts_own_code_together(tiny_mpt, djl_python, make_input):
    callers, inside, batch_sizes = 8, threading.Lock(), []

    class Unsafe:
        initialized = False
        arrived = 0

        def initialize(self, properties):
            self.model, self.initialized = handlers.load_model(properties), True
            self.model.engine.runner = ObservedRunner(self.model.engine.runner, self.observe)

        def observe(self, step):
            hosts.wait_until(lambda: self.arrived == callers)  # which never happens if a waiting request keeps its turn
            batch_sizes.append(len(step))

        def own_code(self):
            assert inside.acquire(blocking=False)
            threading.Event().wait(0.01)
            inside.release()

        @format_djl_output
        def inference(self, inputs):
            self.own_code()
            self.arrived += 1
            texts = generate_text(self.model, None, inputs.get_as_string(), {"ignore_eos_token": True})
            self.own_code()
            return texts

    async def converse():
        handle = handlers.create_handle(Unsafe())
        await handle(warm_up)

        async def call(prompt):
            return [output.content.value_at(0) async for output in await handle(make_input(prompt))]

        return await asyncio.gather(*(call(f"prompt {number}") for number in range(callers)))

    warm_up = djl_python.Input()
    warm_up.properties.update(async_mode="true", model_id=str(tiny_mpt), device_id="-1")
    assert not any(b"error" in frame for (frame,) in asyncio.run(converse()))
    assert max(batch_sizes) == callers


@pytest.mark.parametrize(
    ("example", "mode"),
    [
        ("jumpstart_engine", "rolling"),
        *(variation("jumpstart_engine", mode) for mode in ("async", "plain", "dynamic")),
        ("jumpstart_transformers", "async"),
        *(variation("jumpstart_transformers", mode) for mode in ("rolling", "plain", "dynamic")),
    ],
)
def test_the_examples_answer_under_djls_engine(tmp_path, example, mode):
    folder = write_mpt(tmp_path, eos_token_id=[0, 1])  # our MPT also ends on <|im_end|>, so transformers' should too
    service = driving.load(folder, dtype="fp32")
    text = driving.generate(service, GARDEN, max_new_tokens=8)["generated_text"]
    assert len(text) > 5
    bodies = [
        {"text_inputs": [DAYS, GARDEN], "max_new_tokens": 8, "stopping_criteria": [text[3:5]]},
        {"text_inputs": GARDEN, "max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2},
        {"text_inputs": GARDEN, "max_new_tokens": 2},
    ]
    with (
        hosts.start("engine", folder, mode, model_directory=ROOT / "examples" / example, dtype="fp32") as server,
        ThreadPoolExecutor(4) as pool,
    ):
        bad = pool.submit(server.post, {"text_inputs": DAYS, "top_p": 7})
        assert list(pool.map(server.ask, bodies)) == [driving.ask(service, body) for body in bodies]
        assert (bad.result().json()["code"], "top_p" in bad.result().json()["error"]) == (424, True)
        (reply,) = server.post(GARDEN, "application/x-text").json()
    (expected,) = driving.ask(service, {"text_inputs": GARDEN})
    # This reply is cut off inside a character, which transformers shows and our engine leaves out.
    assert reply[0]["generated_text"].rstrip("\ufffd") == expected[0]["generated_text"]


def test_the_manual_shows_the_example():
    _, _, script = (ROOT / "examples/jumpstart_engine/model.py").read_text().partition("\n\n")
    assert script in (ROOT / "docs/migration.md").read_text()
