"""What clients do with stored responses: go on from one, refer to its items, retrieve it and delete it."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field

from utilities.errors import RequestError, validated
from utilities.formats.base import Body, new_id
from utilities.formats.blocks import Record
from utilities.formats.callers import identify_caller
from utilities.formats.messages import MAX_MESSAGES
from utilities.formats.request import ParsedRequest
from utilities.formats.responses.clients import reads_only_summaries, reads_overflow_from_stream
from utilities.formats.responses.items import list_items
from utilities.formats.responses.parsing import ResponsesRequest
from utilities.formats.responses.rendering import PreviousResponseNotFoundError
from utilities.formatters.hooks import Formatters
from utilities.serving.exchange import Exchange
from utilities.serving.request_limits import MAX_BODY_VALUES, Limits, check_body
from utilities.serving.response_store import ResponseStore, StoredItem, StoredResponse

RESPONSE_QUERIES = ("GET_RESPONSE", "LIST_INPUT_ITEMS", "DELETE_RESPONSE")
MAX_RECALLED_BYTES = 64 << 20  # as much as a body may have
MAX_QUOTED_ID_LENGTH = 128
WHY_NOT_FOUND = "It has expired, was not stored, or belongs to another API key or server"
ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_"}


class ResponseQuery(BaseModel):
    """A request about one stored response. It is a body, since neither DJL nor SageMaker passes on a path."""

    request_type: str = Field(alias="requestType")
    response_id: str
    stream: Literal[False, "false"] = False
    # For a page of the input items.
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def answer_query(body: Body, exchange: Exchange) -> Record:
    """Return the reply to a body whose `requestType` is one of `RESPONSE_QUERIES`."""
    query, store, owner = validated(ResponseQuery, body), exchange.responses, _owner(exchange.headers)
    response = store.find(owner, query.response_id)
    if response is None:
        raise RequestError(f"Response with id {_quoted(query.response_id)} not found. {WHY_NOT_FOUND}", 404)
    if query.request_type == "DELETE_RESPONSE":
        store.delete(owner, query.response_id)
        return {"id": query.response_id, "object": "response", "deleted": True}
    if not response.is_readable:
        raise RequestError("This response cannot be retrieved, since that would bypass the model's formatters", 403)
    return response.read() if query.request_type == "GET_RESPONSE" else _list_input(response, query)


def _list_input(response: StoredResponse, query: ResponseQuery) -> Record:
    items = response.input if query.order == "asc" else response.input[::-1]
    ids = [item.id for item in items]
    if query.after is not None and query.after not in ids:
        raise RequestError(f"after: should be the id of one of the response's input items, got {_quoted(query.after)}")
    start = 0 if query.after is None else ids.index(query.after) + 1
    page = items[start : start + query.limit]
    return {
        "object": "list",
        "data": [_as_listed(item.read()) for item in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": start + query.limit < len(items),
    }


def _as_listed(item: Record) -> Record:
    """Return an item in the full form that OpenAI lists, with a status, and with a message's text as a part."""
    if item["type"] == "message" and isinstance(text := item["content"], str):
        part = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
        item["content"] = [part | {"text": text}]
    return {"status": "completed", **item}


class Continuation:
    """One request for a response. `recall` comes before its body is parsed, and `finish` after."""

    def __init__(self, exchange: Exchange) -> None:
        self._store = exchange.responses
        self._exchange = exchange
        self._owner = _owner(exchange.headers)
        self._input: list[tuple[Any, StoredItem | None]] = []  # each item, and its stored form if it was recalled

    def recall(self, body: Mapping[str, Any], formatters: Formatters, limits: Limits) -> dict[str, Any]:
        """Return the body with the stored items that it names in its input. They count against its limits."""
        given = list_items([] if body.get("input") is None else body["input"])
        if not isinstance(given, list) or len(given) > MAX_MESSAGES:
            return dict(body)  # the parser says what is wrong
        earlier = self._earlier_items(body.get("previous_response_id"))
        referred = list(map(self._referred_item, given))
        recalled = [*earlier, *filter(None, referred)]
        _check_recalled(recalled)
        _refuse_repeats(earlier, given)
        self._input = [(stored.read(), stored) for stored in earlier]
        # An input formatter adds its system message to every turn, and the conversation has it from the first.
        instructions = (_instruction_in(item) for item, _ in self._input)
        added_before = list(filter(None, instructions)) if formatters.for_input else []
        for item, stored in zip(given, referred, strict=True):
            if _instruction_in(item) not in added_before:
                self._input.append((stored.read() if stored else item, stored))
        whole = {**body, "input": [item for item, _ in self._input]}
        if recalled:
            check_body(whole, limits)
        return whole

    def finish(self, parsed: ParsedRequest, formatters: Formatters) -> ResponsesRequest:
        """Return the request with what its body cannot say: what its client needs, and where the response is stored.

        `formatters` may add or remove what the client must not see, so nothing is given out in a way that skips them.
        """
        assert isinstance(parsed, ResponsesRequest)
        if parsed.parameters.asks_for_compaction and formatters.for_output:
            raise RequestError("compaction_trigger: its summary would bypass the model's output formatter", 403)
        headers = self._exchange.client_hints
        self._exchange.streams_overflow = parsed.streams and reads_overflow_from_stream(headers)
        parsed = replace(
            parsed,
            may_pack=formatters.for_output is None,
            repeats_thought_as_summary=parsed.repeats_thought_as_summary or reads_only_summaries(headers),
        )
        return self._with_storing(parsed, is_readable=not (formatters.for_input or formatters.for_output))

    def _with_storing(self, parsed: ResponsesRequest, is_readable: bool) -> ResponsesRequest:
        """Have the response stored, unless the client or the server says not to."""
        if parsed.parameters.store is False:
            return parsed
        if self._store.max_bytes and not self._exchange.is_in_batch:  # a batch would push out the live conversations
            items = [] if parsed.parameters.asks_for_compaction else self._items_to_store(is_readable)
            if sum(item.size for item in items) < self._store.max_bytes:
                store = partial(_store_response, self._store, self._owner, is_readable, items)
                return replace(parsed, store=store, open_streams=self._store.open_streams)
        return replace(parsed, ignored=[*parsed.ignored, "store"]) if parsed.parameters.store else parsed

    def _items_to_store(self, is_readable: bool) -> list[StoredItem]:
        """Return the conversation. Settings are no part of it, so that a later request's own ones count."""
        return [
            stored or StoredItem.of(self._owner, _with_new_id(item), is_readable)
            for item, stored in self._input
            if item["type"] != "configuration_update"
        ]

    def _earlier_items(self, response_id: object) -> list[StoredItem]:
        if not response_id or not isinstance(response_id, str):
            return []
        previous = self._store.find(self._owner, response_id)
        if previous is None:  # DJL passes on only the message, so that has the code too
            raise PreviousResponseNotFoundError(
                f"Previous response with id {_quoted(response_id)} not found. {WHY_NOT_FOUND}. Send the whole "
                f"conversation in input, without previous_response_id ({PreviousResponseNotFoundError.CODE})"
            )
        return previous.items

    def _referred_item(self, given: Any) -> StoredItem | None:
        if not (isinstance(given, dict) and given["type"] == "item_reference"):
            return None
        item_id = given.get("id")
        if not isinstance(item_id, str):
            raise RequestError(f"input: an item_reference should have an id, got {reprlib.repr(item_id)}")
        item = self._store.find_item(self._owner, item_id)
        if item is None:
            raise RequestError(
                f"Item with id {_quoted(item_id)} not found. {WHY_NOT_FOUND}. Send the item itself in input", 404
            )
        return item


def _with_new_id(item: Record) -> Record:
    """Return an item of the body under an id of ours, since one that the client chose could be guessed."""
    return item | {"id": new_id(ID_PREFIXES.get(item["type"], "item_"))}


def _store_response(
    store: ResponseStore, owner: bytes, is_readable: bool, input_items: list[StoredItem], response: Record
) -> bool:
    head = StoredItem.of(owner, response | {"output": []}, is_readable)
    output = [StoredItem.of(owner, item, is_readable) for item in response["output"]]
    return store.add(StoredResponse(head, input_items, output))


def _instruction_in(item: Any) -> Any:
    """Return the content of a system or developer message, or None for any other item."""
    return item.get("content") if isinstance(item, dict) and item.get("role") in ("system", "developer") else None


def _refuse_repeats(earlier: list[StoredItem], given: list[Any]) -> None:
    """Refuse a stored item that the input has again, as OpenAI does. The model would read that turn twice."""
    seen = {item.id for item in earlier}
    for item in given:
        if isinstance(item, dict) and isinstance(item_id := item.get("id"), str):
            if item_id in seen:
                raise RequestError(f"input: the item {_quoted(item_id)} is in the conversation twice. Send it once")
            if item["type"] == "item_reference":
                seen.add(item_id)


def _check_recalled(items: list[StoredItem]) -> None:
    """Keep the stored items to the limits of a body, before they are read. A short body can name a great deal."""
    for count, limit, what in (
        (sum(len(item.json) for item in items), MAX_RECALLED_BYTES, "bytes"),
        (sum(item.values for item in items), MAX_BODY_VALUES, "JSON values"),
    ):
        if count > limit:
            raise RequestError(
                f"input: the stored items that it goes on from have {count} {what}, and the limit is {limit}"
            )


def _owner(headers: Mapping[str, str]) -> bytes:
    """Return a digest of the request's API key. A body's `user` cannot count, since a retrieval has no body."""
    return identify_caller({}, headers)


def _quoted(given_id: str) -> str:
    return repr(given_id[:MAX_QUOTED_ID_LENGTH])
