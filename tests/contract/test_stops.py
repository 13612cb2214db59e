import pytest

from tests.support.hosts import joined

pytestmark = pytest.mark.needs_language

DAYS, GARDEN = "Monday, Tuesday,", "My garden is"


def test_the_model_knows_its_days(server):
    assert server.generate(DAYS, max_new_tokens=5)["generated_text"] == " Wednesday, Thursday, Friday"


def test_a_stop_inside_a_token_ends_generation_there(server):
    reply = server.generate(DAYS, stop="nesd", details=True)
    assert reply["generated_text"] == " Wed"
    assert (reply["details"]["finish_reason"], reply["details"]["generated_tokens"]) == ("stop_sequence", 1)


def test_jumpstart_keeps_the_stop_string(server):
    assert server.ask({"text_inputs": DAYS, "stopping_criteria": ["nesd"]}) == [[{"generated_text": " Wednesd"}]]


def test_the_front_of_a_stop_string_is_not_streamed(server):
    stops = {"stop_sequences": [", Thursday, Fri"]}
    assert joined(server.stream(DAYS, **stops)) == server.generate(DAYS, **stops)["generated_text"] == " Wednesday"


def test_held_text_is_released_at_the_end(server):
    assert joined(server.stream(DAYS, max_new_tokens=3, stop=[" Thursday!!"])) == " Wednesday, Thursday"


def test_each_row_stops_on_its_own(server):
    days, garden = server.generate([DAYS, GARDEN], stop=["Friday"], max_new_tokens=12, details=True)
    assert days["generated_text"] == " Wednesday, Thursday, "
    assert (garden["details"]["finish_reason"], garden["details"]["generated_tokens"]) == ("length", 12)


def test_a_chat_turn_ends_at_eos_without_showing_it(server):
    reply = server.generate(
        "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\n", max_new_tokens=200, details=True
    )
    assert reply["details"]["finish_reason"] == "eos_token"
    assert reply["details"]["tokens"][-1]["special_token"]
    assert "<|im_end|>" not in reply["generated_text"]


@pytest.mark.parametrize("tokens", [7, 8, 9])
def test_streams_carry_whole_characters(server, tokens):
    prompt = "🦊 🦊 🦊 🦊"
    text = joined(server.stream(prompt, max_new_tokens=tokens))
    assert set(text) == {" ", "🦊"}
    assert text == server.generate(prompt, max_new_tokens=tokens)["generated_text"]


def test_a_special_token_can_be_a_stop_string(server):
    reply = server.generate("<|im_start|>user\nSay hi.<|im_end|>\n", stop=["<|im_start|>"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == ("", "stop_sequence")
