from concurrent.futures import ThreadPoolExecutor

import pytest

DAYS = "Monday, Tuesday,"


def test_temperature_zero_is_greedy(server):
    assert server.generate(DAYS, temperature=0, top_p=1, max_new_tokens=8) == server.generate(DAYS, max_new_tokens=8)


def test_a_temperature_samples_unless_do_sample_is_false(server):
    def texts(**more):
        return [server.generate(DAYS, temperature=1.4, seed=seed, max_new_tokens=8, **more) for seed in range(1, 6)]

    sampled = texts()
    assert len({reply["generated_text"] for reply in sampled}) >= 4
    assert texts() == sampled
    assert texts(do_sample=False) == [server.generate(DAYS, max_new_tokens=8)] * 5


def test_without_a_seed_samples_differ(server):
    assert len({server.generate(DAYS, temperature=3, max_new_tokens=8)["generated_text"] for _ in range(3)}) > 1


@pytest.mark.on_every_host
def test_each_request_keeps_its_own_parameters_and_result_under_load(cpp, server):
    variations = [{}, {"top_k": 5}, {"repetition_penalty": 1.4}, {"top_p": 0.8, "temperature": 1.3}]

    def ask(number):
        parameters = {"max_new_tokens": 4 + number, "seed": number, "details": True, **variations[number % 4]}
        return server.generate(DAYS * (1 + number), **parameters)

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert together == [ask(number) for number in range(16)]


def test_max_time_ends_generation_with_what_there_is(server):
    details = server.generate(DAYS, max_time=1e-6, max_new_tokens=500, ignore_eos_token=True, details=True)["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 1)
