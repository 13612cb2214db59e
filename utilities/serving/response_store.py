"""Hold finished responses and their items in memory, within a number of bytes and an age."""

from __future__ import annotations

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from utilities.formats.responses.parsing import OpenResponse
from utilities.system.json_values import measure

ENTRY_BYTES = 512  # what Python needs to hold and find an item or a response, beside its JSON
REFERENCE_BYTES = 8


class StoredItem(NamedTuple):
    """An item of a conversation, as JSON, so that its size is known and no reader can change it."""

    owner: bytes
    id: str
    json: bytes
    values: int  # how many JSON values it has
    is_readable: bool  # whether its owner may retrieve it, and not only go on from it

    @classmethod
    def of(cls, owner: bytes, item: dict[str, Any], is_readable: bool = True) -> StoredItem:
        return cls(owner, item["id"], to_json(item, inf_nan_mode="null"), measure(item).values, is_readable)

    @property
    def size(self) -> int:
        return len(self.json) + ENTRY_BYTES

    def read(self) -> dict[str, Any]:
        return dict(from_json(self.json))


@dataclass
class StoredResponse:
    """A response, with the whole conversation that led to it. It shares those items with the earlier responses."""

    head: StoredItem  # the response without its output
    input: Sequence[StoredItem]
    output: Sequence[StoredItem]
    last_use: float = field(default_factory=time.monotonic)

    @property
    def items(self) -> list[StoredItem]:
        return [*self.input, *self.output]

    @property
    def is_readable(self) -> bool:
        return all(item.is_readable for item in (self.head, *self.items))

    @property
    def own_size(self) -> int:
        return self.head.size + REFERENCE_BYTES * (len(self.input) + len(self.output))

    def read(self) -> dict[str, Any]:
        return self.head.read() | {"output": [item.read() for item in self.output]}


class ResponseStore:
    """Keeps the responses that were used most recently. An item stays for as long as any of them has it.

    Everything has an owner, and to any other it is as if it did not exist. Any thread may call any method.
    """

    def __init__(self, max_bytes: int, max_idle_seconds: float) -> None:
        self.max_bytes = max_bytes
        self.used_bytes = 0
        self._max_idle_seconds = max_idle_seconds
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()  # least recently used first
        self._items: dict[str, StoredItem] = {}
        self._holders: Counter[StoredItem] = Counter()  # how many responses have each version of each item
        # The streams that are being written, by the ids that they have sent. DJL does not say when a client stops one.
        self.open_streams: WeakValueDictionary[str, OpenResponse] = WeakValueDictionary()
        self._lock = threading.RLock()  # the garbage collector can close a stream, which stores it, at any point

    def __len__(self) -> int:
        return len(self._responses)

    def add(self, response: StoredResponse) -> bool:
        """Store a response, and drop others to make room. If it would not fit even alone, return False instead."""
        if response.own_size + sum(item.size for item in response.items) > self.max_bytes:
            return False
        with self._lock:
            if response.head.id in self._responses:  # a stream that has grown since
                self._remove(response.head.id)
            self._responses[response.head.id] = response
            self.used_bytes += response.own_size
            for item in response.items:
                if not self._holders[item]:
                    self.used_bytes += item.size
                self._holders[item] += 1
                self._items[item.id] = item
            self._drop_old()
        return True

    def find(self, owner: bytes, response_id: str) -> StoredResponse | None:
        self._catch_up(response_id)
        with self._lock:
            response = self._visible(owner, response_id)
            if response:
                response.last_use = time.monotonic()
                self._responses.move_to_end(response_id)
            return response

    def find_item(self, owner: bytes, item_id: str) -> StoredItem | None:
        self._catch_up(item_id)
        with self._lock:
            self._drop_old()
            item = self._items.get(item_id)
            return item if item and item.owner == owner else None

    def delete(self, owner: bytes, response_id: str) -> bool:
        """Remove a response, and return whether there was one."""
        if self.find(owner, response_id) is None:
            return False
        if stream := self.open_streams.get(response_id):
            stream.stop_storing()
        with self._lock:
            if response_id in self._responses:
                self._remove(response_id)
        return True

    def drop_expired(self) -> None:
        """Free what has expired. The other methods do that too, but requests in other formats call none of them."""
        with self._lock:
            self._drop_old()

    def _catch_up(self, any_id: str) -> None:
        if stream := self.open_streams.get(any_id):
            stream.store_so_far("in_progress")

    def _visible(self, owner: bytes, response_id: str) -> StoredResponse | None:
        self._drop_old()
        response = self._responses.get(response_id)
        return response if response and response.head.owner == owner else None

    def _drop_old(self) -> None:
        oldest_allowed = time.monotonic() - self._max_idle_seconds
        while self._responses:
            response_id, response = next(iter(self._responses.items()))
            if self.used_bytes <= self.max_bytes and response.last_use > oldest_allowed:
                return
            self._remove(response_id)

    def _remove(self, response_id: str) -> None:
        response = self._responses.pop(response_id)
        self.used_bytes -= response.own_size
        for item in response.items:
            self._holders[item] -= 1
            if not self._holders[item]:
                del self._holders[item]
                self.used_bytes -= item.size
                if self._items.get(item.id) == item:
                    del self._items[item.id]
