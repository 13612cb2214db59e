import json
from queue import SimpleQueue

import pytest

from handlers.hosts import sagemaker
from tests.support import hosts
from tests.support.driving import ask, chunks_for, load
from utilities.formatters.hooks import Formatters
from utilities.types import RawRequest

JSON_LINES, CSV = "application/jsonlines", "text/csv"


def results(service, body, content_type):
    chunks = chunks_for(service, body if isinstance(body, bytes) else body.encode(), {"content-type": content_type})
    assert (chunks[0].status, chunks[0].headers["Content-Type"]) == (200, JSON_LINES), chunks[0].data
    return [json.loads(line) for line in "".join(chunk.data for chunk in chunks).removesuffix("\n").split("\n")]


def test_more_records_than_the_queue_holds_come_back_in_order(tiny_mpt, mpt_service):
    records = [{"inputs": f"a{number}", "parameters": {"max_new_tokens": 1 + number % 7}} for number in range(40)]
    service = load(tiny_mpt, max_rolling_batch_size=4, max_queued_requests=0)
    body = "\n".join(map(json.dumps, records))
    assert results(service, body, JSON_LINES) == [ask(mpt_service, record) for record in records]


def test_a_record_that_finds_the_queue_full_waits_its_turn(tiny_mpt, mpt_service):
    record = {"inputs": "a", "parameters": {"max_new_tokens": 20, "n": 3, "temperature": 1, "seed": 1}}
    service = load(tiny_mpt, max_rolling_batch_size=4, max_queued_requests=0)
    assert results(service, f"{json.dumps(record)}\n" * 8, JSON_LINES) == [ask(mpt_service, record)] * 8


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")]
)
def test_each_record_has_its_own_format_and_a_bad_one_fails_alone(mpt_service, encoding, ending):
    lines = ['{"text_inputs": "x\u2028é"}', "{", '{"inputs": ""}', '{"inputs": "a", "stream": true}']
    body = "".join(line + ending for line in lines).encode(encoding)
    flat, broken, empty, streamed = results(mpt_service, body, JSON_LINES)
    assert (flat, streamed) == (ask(mpt_service, {"text_inputs": "x\u2028é"}), ask(mpt_service, {"inputs": "a"}))
    assert (broken["code"], broken["error"][:9], empty["code"]) == (400, "Record 2:", 400)


def test_a_lone_record_is_an_ordinary_request(mpt_service):
    for content_type in (JSON_LINES, CSV):
        (chunk,) = chunks_for(mpt_service, b'{\n"inputs": ""}', {"content-type": content_type})
        assert chunk.status == 400


@pytest.mark.parametrize(
    "table",
    [
        'Monday\n"a, ""b""\nc"\n',
        'inputs\r\nMonday\r\n\r\n"a, ""b""\nc"',
        'id, Inputs\n1, Monday\n \n2, "a, ""b""\nc"',
        'prompt\nMonday\n"a, ""b""\nc"',
        ',,\nid,Text,\n1,Monday,\n,,\n2,"a, ""b""\nc",',
    ],
)
def test_csv_has_one_column_or_a_header(mpt_service, table):
    assert results(mpt_service, table, CSV) == [ask(mpt_service, {"inputs": text}) for text in ("Monday", 'a, "b"\nc')]


def test_the_content_type_can_say_whether_there_is_a_header(mpt_service):
    replies = [ask(mpt_service, {"inputs": text}) for text in ("prompt", "text")]
    assert results(mpt_service, "prompt\ntext", f"{CSV}; header=absent") == replies
    assert results(mpt_service, "Customer review\nprompt\ntext", f"{CSV};charset=utf-8;header=present") == replies


def test_other_columns_are_parameters_and_a_ragged_row_fails_alone(mpt_service):
    short, ragged, default = results(mpt_service, "inputs,max_new_tokens\na,2\na,b,c\na,", CSV)
    assert short == ask(mpt_service, {"inputs": "a", "parameters": {"max_new_tokens": 2}})
    assert default == ask(mpt_service, {"inputs": "a"})
    assert ragged["error"].startswith("Record 2: should have 2 columns, got 3")


@pytest.mark.parametrize(
    ("body", "content_type", "complaint"),
    [
        ("id,body\n1,a", CSV, "names the column inputs"),
        ("instruction,input\na,b", CSV, "unclear which column"),
        ("inputs,seed,seed\na,1,2", CSV, "a name of its own"),
        ("March export\n\nprompt\na", CSV, "Row 2 of the CSV body looks like its header"),
        ("March export,\nid,inputs\n1,a", CSV, "Row 2 of the CSV body looks like its header"),
        ("sep=;\nid;prompt\n1;a", CSV, "separated by commas"),
        ("id;inputs\n1;a", CSV, "separated by commas"),
        ('a\n"b\nc', CSV, "not valid CSV at line 3"),
        ("inputs\n", CSV, "1 to 100000 records, got 0"),
        ("\n", JSON_LINES, "1 to 100000 records, got 0"),
        ('{"inputs": "a"}\n{"inputs": "b"}', "application/json", "Content-Type: application/jsonlines"),
    ],
)
def test_a_body_that_cannot_be_split_is_explained(mpt_service, body, content_type, complaint):
    (chunk,) = chunks_for(mpt_service, body.encode(), {"content-type": content_type})
    assert (chunk.status, complaint in chunk.data) == (400, True), chunk.data


def test_a_formatters_text_stays_on_one_line(mpt_service, monkeypatch):
    monkeypatch.setattr(mpt_service, "formatters", Formatters(for_output=lambda _: "two\nlines"))
    assert results(mpt_service, "a\nb", CSV) == ["two\nlines"] * 2


def test_a_client_that_leaves_ends_all_its_records(tiny_mpt):
    service = load(tiny_mpt, max_rolling_batch_size=2)
    endless = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 2000, "ignore_eos_token": True}})
    sent = SimpleQueue()
    cancel = service.submit(RawRequest(f"{endless}\n".encode() * 500, {"content-type": JSON_LINES}), sent.put)
    hosts.wait_until(lambda: not service.engine.idle)
    cancel()
    hosts.wait_until(lambda: service.engine.idle)
    assert sent.qsize() < 10


def test_the_toolkit_answers_records_too(mpt_service):
    reply = sagemaker.output_fn(sagemaker.predict_fn(sagemaker.input_fn("a\nb", CSV), mpt_service), JSON_LINES)
    assert list(map(json.loads, reply.splitlines())) == [ask(mpt_service, {"inputs": text}) for text in "ab"]
