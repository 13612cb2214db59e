"""Drive a service in this process, watch or disturb its steps, and compare it with transformers."""

import json
import random
from functools import partial
from queue import SimpleQueue

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from handlers.generic import GenericService
from handlers.services.families import service_for
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.runners import LogitRecorder, ObservedRunner
from utilities.engine.cache.pages import pages_for
from utilities.kernels.batch import MAX_SCORED_ROWS, Batch, BatchEntry, StateAccess
from utilities.types import RawRequest, Request, Stopping

TEXT = (  # the opening of Pride and Prejudice
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife. However little known the feelings or views of such a man may be on his first entering a neighbourhood, this "
    "truth is so well fixed in the minds of the surrounding families, that he is considered the rightful property of "
    'some one or other of their daughters. "My dear Mr. Bennet," said his lady to him one day, "have you heard that '
    'Netherfield Park is let at last?" Mr. Bennet replied that he had not. "But it is," returned she; "for Mrs. Long '
    'has just been here, and she told me all about it." Mr. Bennet made no answer.'
)


def load(folder, **options):
    """Return a service for this checkpoint, on the CPU unless the options say otherwise."""
    properties = {"model_id": str(folder), "device_id": -1, **options}
    service = service_for(properties)
    service.initialize(properties)
    return service


def load_generic(folder, **options):
    """Do as `load` does, but on the fallback, whatever the model."""
    service = GenericService()
    service.initialize({"model_id": str(folder), "device_id": -1, **options})
    return service


def random_prompt(length, seed=0):
    return tuple(random.Random(seed).choices(range(VOCAB_SIZE), k=length))


def trace(service, prompts, new_tokens, adapters=None):
    """Generate greedily from all the prompts together. Return each one's tokens, and the logits of its new tokens."""
    engine = service.engine
    sequences = []
    for prompt, name in zip(prompts, adapters or [None] * len(prompts), strict=True):
        adapter = service.adapters.find(name) if name else None
        engine.add(Request(tuple(prompt), Stopping(new_tokens), adapter=adapter))
        sequences.append(engine.scheduler.waiting[-1])

    runner = engine.runner
    recorder = LogitRecorder(runner)
    engine.runner = recorder
    try:
        while not engine.idle:
            engine.step()
    finally:
        engine.runner = runner
    assert all(len(recorder.logits[sequence]) == new_tokens for sequence in sequences)
    return [(sequence.tokens, torch.stack(list(recorder.logits[sequence].values()))) for sequence in sequences]


def fail_at_step(service, number, for_good=False):
    """Make the service's runner raise at its `number`th step from here, counting from 1, or from that step on."""
    steps = 0

    def count_and_fail(step):
        nonlocal steps
        steps += 1
        if steps == number or (for_good and steps > number):
            raise RuntimeError("injected\nfault")

    service.engine.runner = ObservedRunner(service.engine.runner, count_and_fail)


def rows_computed(service):
    """Return a list that gains the number of rows in each of the decoder's batches from here on."""
    forward = service.engine.runner.forward
    counts = []

    def count_and_forward(batch):
        counts.append(len(batch.token_ids))
        return forward(batch)

    service.engine.runner.forward = count_and_forward
    return counts


def in_transformers(folder):
    """Return a function from tokens to transformers' logits for them, [tokens, vocabulary] in fp32."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )

    @torch.no_grad()
    def logits(tokens):
        return model(torch.tensor([tokens])).logits[0]

    return logits


def in_torch_backend(folder):
    """Return a function from tokens to our torch back end's logits for them, on the CPU in fp32.

    It is the oracle where llm-foundry cannot be had. tests/handlers/test_mpt.py compares the two.
    """
    return partial(every_logit, load(folder, attention_backend="torch", dtype="fp32"))


def every_logit(service, tokens):
    """Return an idle service's logits at each of these tokens."""
    capacity = service.engine.capacity
    pages, rows = range(pages_for(len(tokens)) * len(capacity.windows)), []
    state = range(len(pages), len(pages) + capacity.state_pages)
    for start in range(0, len(tokens), MAX_SCORED_ROWS):
        chunk = tokens[start : start + MAX_SCORED_ROWS]
        entry = BatchEntry(
            chunk, start, pages, len(chunk), state=StateAccess(state if start else (), {len(chunk): state})
        )
        rows.append(service.engine.runner.forward(Batch.of([entry])).clone())
    return torch.cat(rows)


def mean_divergence_on_text(oracle, service):
    tokens = service.vocabulary.encode(TEXT, False)
    expected, actual = oracle(tokens).log_softmax(-1), every_logit(service, tokens).log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def divergence(expected, actual):
    """Return the largest KL divergence of any row of logits."""
    expected, actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).max())


def divergence_from(oracle, service, prompts, new_tokens=8):
    """Return the largest KL divergence from the oracle's logits, over a greedy generation from each prompt."""
    traces = trace(service, prompts, new_tokens)
    return max(divergence(oracle(tokens[:-1])[-new_tokens:], logits) for tokens, logits in traces)


def divergence_token_by_token(oracle, service, prompts, new_tokens):
    """Do as `divergence_from` does, for a model whose logits depend on the length: run the oracle once per token."""
    divergences = []
    for prompt, (tokens, logits) in zip(prompts, trace(service, prompts, new_tokens), strict=True):
        expected = torch.stack([oracle(tokens[:length])[-1] for length in range(len(prompt), len(tokens))])
        divergences.append(divergence(expected, logits))
    return max(divergences)


def chunks_for(service, body, headers=None, route="invocations"):
    """Submit a body, as bytes or as a value to encode in JSON, and return every chunk of the reply."""
    if not isinstance(body, bytes):
        body = json.dumps(body).encode()
    queue = SimpleQueue()
    service.submit(RawRequest(body, headers or {}, route), queue.put)
    chunks = [queue.get(timeout=120)]
    while not chunks[-1].last:
        chunks.append(queue.get(timeout=120))
    return chunks


def ask(service, body):
    """Return the parsed reply to a request that must succeed and is not streamed."""
    (chunk,) = chunks_for(service, body)
    assert chunk.status == 200, chunk.data
    return json.loads(chunk.data)


def generate(service, prompt, **parameters):
    return ask(service, {"inputs": prompt, "parameters": {"details": True, **parameters}})


def token_ids(reply):
    return [token["id"] for token in reply["details"]["tokens"]]


def generated_by_transformers(folder, prompt, **parameters):
    """Return the new token ids of each sequence from transformers' `generate` in fp32, up to its EOS."""
    config = AutoConfig.from_pretrained(folder)
    model_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = model_class.from_pretrained(folder, dtype=torch.float32)
    input_ids = torch.tensor([prompt])
    output_ids = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), do_sample=False, **parameters)
    first_new = 1 if config.is_encoder_decoder else len(prompt)
    eos = parameters.get("eos_token_id", config.eos_token_id)
    return [row[: row.index(eos) + 1] if eos in row else row for row in output_ids[:, first_new:].tolist()]
