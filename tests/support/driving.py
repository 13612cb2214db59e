"""Drive a service in this process."""

import json
import random
from collections import defaultdict
from queue import SimpleQueue

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from handlers.families import service_for
from tests.support.checkpoints import VOCAB_SIZE
from utilities.types import RawRequest, Request, Stopping


def load(folder, **options):
    properties = {"model_id": str(folder), "device_id": -1, **options}
    service = service_for(properties)
    service.initialize(properties)
    return service


def random_prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(VOCAB_SIZE), k=length))


def trace(service, prompts, new_tokens, adapters=None):
    """Generate greedily from all prompts together. Per prompt: its tokens, and the logits behind each new one."""
    engine, runner, forward = service.engine, service.engine.runner, service.engine.runner.forward
    rows, sequences, sampled = defaultdict(dict), {}, []

    def note_the_sequences(step, questions):
        ends = [(work, work.end + len(work.draft_tokens)) for work in step]
        sampled[:] = [(work.sequence, position) for work, end in ends for position in range(end - work.sampled, end)]
        return runner(step, questions)

    def record_the_logits(batch):
        logits = forward(batch)
        for (sequence, position), row in zip(sampled, logits, strict=True):
            rows[sequence][position] = row.to("cpu", torch.float32, copy=True)  # a wrong guess's is replaced later
        return logits

    for prompt, name in zip(prompts, adapters or [None] * len(prompts), strict=True):
        engine.add(Request(tuple(prompt), Stopping(new_tokens), adapter=name and service.adapters.find(name)))
        sequences[prompt] = engine.scheduler.waiting[-1]
    engine.runner, runner.forward = note_the_sequences, record_the_logits
    try:
        while not engine.idle:
            engine.step()
    finally:
        engine.runner, runner.forward = runner, forward
    assert all(len(rows[sequence]) == new_tokens for sequence in sequences.values())
    return [(sequences[prompt].tokens, torch.stack([*rows[sequences[prompt]].values()])) for prompt in prompts]


def fail_at_step(service, number):
    runner, steps = service.engine.runner, iter(range(1, 10**6))

    def faulty(step, questions):
        if next(steps) == number:
            raise RuntimeError("injected\nfault")
        return runner(step, questions)

    service.engine.runner = faulty


def rows_computed(service):
    """A list that gains each step's count of rows."""
    counts, forward = [], service.engine.runner.forward

    def counting(batch):
        counts.append(len(batch.token_ids))
        return forward(batch)

    service.engine.runner.forward = counting
    return counts


def in_transformers(folder):
    """tokens -> [len(tokens), vocabulary], in fp32"""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0])


def divergence(expected, actual):
    """The largest KL divergence of any row."""
    expected, actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).max())


def divergence_from(oracle, service, prompts, new_tokens=8):
    traces = trace(service, prompts, new_tokens)
    return max(divergence(oracle(tokens[:-1])[-new_tokens:], logits) for tokens, logits in traces)


def chunks_for(service, body, headers=None, route="invocations"):
    queue = SimpleQueue()
    service.submit(
        RawRequest(body if isinstance(body, bytes) else json.dumps(body).encode(), headers or {}, route), queue.put
    )
    chunks = [queue.get(timeout=120)]
    while not chunks[-1].last:
        chunks.append(queue.get(timeout=120))
    return chunks


def generate(service, prompt, **parameters):
    return ask(service, {"inputs": prompt, "parameters": {"details": True, **parameters}})


def token_ids(reply):
    return [token["id"] for token in reply["details"]["tokens"]]


def ask(service, body):
    (chunk,) = chunks_for(service, body)
    assert chunk.status == 200, chunk.data
    return json.loads(chunk.data)


def generated_by_transformers(folder, prompt, **parameters):
    """The new token ids of each sequence that `generate` returns, in fp32, up to its EOS."""
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model, ids = auto.from_pretrained(folder, dtype=torch.float32), torch.tensor([prompt])
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **parameters)
    end, new = (
        parameters.get("eos_token_id", config.eos_token_id),
        rows[:, 1 if config.is_encoder_decoder else len(prompt) :].tolist(),
    )
    return [row[: row.index(end) + 1] if end in row else row for row in new]
