"""`InferenceServer` against a plain transformers loop."""

import itertools
import os
import signal

import datasets
import numpy as np
import psutil
import pytest
import torch
import transformers

from handlers import InferenceServer
from handlers.dataset_map.batching import WINDOW, MapBatcher, split_output
from handlers.dataset_map.models import load_transformers_model
from handlers.dataset_map.pool import WorkerError
from tests.support.checkpoints import write_llama, write_model, write_mpt
from tests.support.driving import random_prompt
from tests.support.hosts import is_alive
from tests.support.tools import variation

IDS = [list(random_prompt(length, seed)) for seed, length in enumerate([5, 9, 5, 2, 9, 5, 30])]
LABELLED = [{"input_ids": ids, "labels": [-100] * (row % 2) + ids[row % 2 :], "id": row} for row, ids in enumerate(IDS)]
BERT = transformers.BertConfig(
    vocab_size=307,
    hidden_size=16,
    num_attention_heads=2,
    num_hidden_layers=2,
    intermediate_size=16,
    initializer_range=0.5,
)
T5 = {"model_type": "t5", "d_model": 16, "d_ff": 16, "num_layers": 2, "decoder_start_token_id": 1}


@torch.no_grad()
def loop(model, records):
    inputs = ({name: torch.tensor([value]) for name, value in record.items() if name != "id"} for record in records)
    return [model(**tensors, output_hidden_states=True) for tensors in inputs]


def assert_same(outputs, expected):
    for output, reference in zip(outputs, expected, strict=True):
        assert type(output) is type(reference)
        wanted = {
            name: value for name, value in reference.items() if isinstance(value, torch.Tensor) or "hidden" in name
        }
        torch.testing.assert_close({name: output[name] for name in wanted}, wanted, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=[False, True], ids=["replicas", "fsdp"])
def server(request, llama):
    workers = min(torch.cuda.device_count(), 2) or 2
    with InferenceServer(llama, workers, fsdp=request.param, cpu_offload=request.param) as started:
        yield started


@pytest.mark.parametrize("count", [0, 1, len(LABELLED)])
def test_each_record_gets_its_own_output_and_loss_however_the_batches_divide(server, llama, count):
    assert_same(server.map(None, LABELLED[:count]), loop(load_transformers_model(str(llama)), LABELLED[:count]))


def test_a_lambda_runs_in_the_workers_on_a_dataset_of_texts(server, llama):
    texts, layer = ["my garden", "is", "green and good"] * 20, 1
    results = server.map(
        lambda output: (os.getpid(), output.hidden_states[layer].shape[:2]), datasets.Dataset.from_dict({"text": texts})
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    assert [shape for _, shape in results] == [(1, len(tokenizer.encode(text))) for text in texts]
    assert os.getpid() not in {worker for worker, _ in results}
    assert server.map(lambda _: None, texts) == [None] * 60


def test_an_exception_arrives_with_its_traceback_and_the_server_goes_on(server):
    def only_short_ones(output):
        return {5: "short"}[output.logits.shape[1]]

    with pytest.raises(KeyError) as raised:
        server.map(only_short_ones, LABELLED[:2])
    assert "on record 1" in str(raised.value.__cause__)
    assert "in only_short_ones" in str(raised.value.__cause__)
    with pytest.raises(ValueError, match="Record 1 should be"):
        server.map(None, ["a", 5])
    assert server.map(only_short_ones, LABELLED[:1]) == ["short"]


def test_an_abandoned_imap_reads_little_and_does_not_leak_into_the_next(server):
    counter = itertools.count()
    abandoned = server.imap(lambda _: "stale", ({"input_ids": [1] * (1 + number % 9)} for number in counter))
    assert next(abandoned) == "stale"
    assert next(counter) <= 4 * WINDOW
    assert server.map(lambda output: output.logits.shape[1], LABELLED) == list(map(len, IDS))
    with pytest.raises(RuntimeError, match="ended by a later one"):
        next(abandoned)


@pytest.mark.parametrize("fsdp", [variation(False), True])
def test_a_worker_that_is_killed_ends_the_run_and_the_other_workers(fsdp):
    server, before = (
        InferenceServer(transformers.BertModel(BERT), min(torch.cuda.device_count(), 2) or 2, fsdp),
        set(psutil.Process().children()),
    )
    assert not server.running
    server.start()
    workers = set(psutil.Process().children()) - before
    with pytest.raises(WorkerError, match="killed by signal 9"):
        server.map(lambda output: output[0].shape[1] == 9 and os.kill(os.getpid(), signal.SIGKILL), IDS_ONLY * 50)
    assert not server.running
    assert not any(map(is_alive, workers))
    with pytest.raises(RuntimeError, match="not running"):
        server.map(None, [])


IDS_ONLY = [{"input_ids": ids} for ids in IDS]
KINDS = {
    "encoder": (
        lambda _: transformers.BertModel(BERT),
        [{"input_ids": ids, "attention_mask": [int(at != 2) for at in range(len(ids))]} for ids in IDS],
    ),
    "masked": (lambda _: transformers.BertForMaskedLM(BERT), LABELLED),
    "classifier": (
        lambda _: transformers.BertForSequenceClassification(BERT),
        [record | {"labels": row % 2} for row, record in enumerate(IDS_ONLY)],
    ),
    "encoder-decoder": (
        lambda folder: transformers.AutoModelForSeq2SeqLM.from_pretrained(write_model(folder, T5)),
        LABELLED,
    ),
    "mpt": (lambda folder: load_transformers_model(str(write_mpt(folder))), LABELLED),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batching_changes_no_result_for_any_kind_of_model(tmp_path, kind):
    build, records = KINDS[kind]
    model, outputs = build(tmp_path).eval(), {}
    batches = list(MapBatcher(model, None, batch_tokens=512).batches(records))
    assert len(batches) == (len(records) if kind == "classifier" else 4)
    for numbers, inputs, label_shift in batches:
        with torch.no_grad():
            whole = model(**inputs, output_hidden_states=True)
        outputs |= zip(numbers, split_output(whole, inputs, label_shift), strict=True)
    assert_same([outputs[number] for number in range(len(records))], loop(model, records))


def test_a_record_loses_its_padding_and_keeps_its_inputs_whatever_their_type():
    class Wrapped(transformers.BertForMaskedLM):
        def forward(self, input_ids, **others):
            return super().forward(input_ids, **others)

    record = {"input_ids": [0, 7, 8, 0], "attention_mask": [0, 1, 1, 0], "labels": [-100, 7, 8, -100]}
    (batch,) = MapBatcher(Wrapped(BERT), None, 512).batches(
        [{name: np.array(record[name], np.int16) for name in record}]
    )
    assert {name: tensor.tolist() for name, tensor in batch.inputs.items()} == {
        name: [record[name][1:3]] for name in record
    }
    assert {tensor.dtype for tensor in batch.inputs.values()} == {torch.long}


def test_a_model_that_has_run_here_gives_the_same_there(llama):
    model = load_transformers_model(str(llama))
    expected = loop(model, LABELLED)
    with InferenceServer(model) as server:
        assert_same(server.map(None, LABELLED), expected)


def test_an_mpt_that_transformers_would_get_wrong_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot be trusted"):
        InferenceServer(write_mpt(tmp_path, attn_config={"alibi_bias_max": 16})).start()
