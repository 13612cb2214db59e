"""Open and close SageMaker's sticky sessions, as LMI does.

SageMaker sends all of a session's requests to one instance, which has their prefix cache and their stored responses. So
a session needs to hold nothing itself.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Mapping

from utilities.errors import RequestError

SESSION_HEADER = "X-Amzn-SageMaker-Session-Id"
CLOSED_SESSION_HEADER = "X-Amzn-SageMaker-Closed-Session-Id"
NEW_SESSION = "NEW_SESSION"  # both the request's type and its session's id
SESSION_REQUESTS = (NEW_SESSION, "CLOSE")
MAX_SESSIONS = 100_000
TURNED_OFF = "stateful sessions are not enabled. Set option.enable_stateful_sessions=true"


class Sessions:
    """The open sessions of one server. Any thread may call any method."""

    def __init__(self, are_enabled: bool, lifetime_seconds: int) -> None:
        self._are_enabled = are_enabled
        self._lifetime_seconds = lifetime_seconds
        self._end_times: OrderedDict[str, float] = OrderedDict()  # oldest first
        self._lock = threading.Lock()

    def check(self, headers: Mapping[str, str]) -> None:
        """Refuse a request that names a session which is not open here."""
        session_id = headers.get(SESSION_HEADER.lower())
        if not session_id:
            return
        if not self._are_enabled:
            raise RequestError(f"{SESSION_HEADER}: {TURNED_OFF}")
        if session_id != NEW_SESSION and self._end_times.get(session_id, 0) < time.time():
            raise RequestError(f"session not found: {session_id[:64]}. It has expired or was closed, so open a new one")

    def answer(self, request_type: str, headers: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
        """Open or close a session, and return the reply's body and headers."""
        if not self._are_enabled:
            raise RequestError(f"requestType: {TURNED_OFF}")
        if request_type == NEW_SESSION:
            return self._open()
        session_id = headers.get(SESSION_HEADER.lower(), "")
        with self._lock:
            if self._end_times.pop(session_id, None) is None:
                raise RequestError(f"{SESSION_HEADER}: should name the open session to close, got {session_id[:64]!r}")
        return {"result": f"Session {session_id} closed"}, {CLOSED_SESSION_HEADER: session_id}

    def _open(self) -> tuple[dict[str, str], dict[str, str]]:
        session_id, now = str(uuid.uuid4()), time.time()
        with self._lock:
            while self._end_times and next(iter(self._end_times.values())) < now:
                self._end_times.popitem(last=False)
            if len(self._end_times) >= MAX_SESSIONS:
                raise RequestError(f"The server has {MAX_SESSIONS} open sessions, which is its limit. Close some", 429)
            self._end_times[session_id] = end_time = now + self._lifetime_seconds
        expires = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(end_time))
        return {"result": f"Session {session_id} created"}, {SESSION_HEADER: f"{session_id}; Expires={expires}"}
