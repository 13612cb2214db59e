"""Find out, from its URL and a trial request, how to ask an endpoint for a stream."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from handlers.bench.streams import StreamError, TimedStream, stream
from utilities.errors import LoadError

logger = logging.getLogger(__name__)

# The routes to try when a URL has only this much of a path.
ROUTES_BY_PREFIX = {"": ("/v1/completions", "/invocations"), "/v1": ("/v1/completions",)}
NO_SUCH_ROUTE = (404, 405)
BAD_BODY = (400, 422, 424)


@dataclass(frozen=True)
class Endpoint:
    """A route that streams. Its path says whether it takes OpenAI's bodies or those of LMI and TGI."""

    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    ignores_eos: bool = True

    def generate(self, prompt: str, new_tokens: int) -> TimedStream:
        return stream(self.url, self._body(prompt, new_tokens), self.api_key)

    def _body(self, prompt: str, new_tokens: int) -> dict[str, Any]:
        path = urlsplit(self.url).path
        full_length = {"ignore_eos": True} if self.ignores_eos else {}
        if not path.endswith("/completions"):
            return {"inputs": prompt, "parameters": {"max_new_tokens": new_tokens, **full_length}, "stream": True}
        body: dict[str, Any]
        if path.endswith("/chat/completions"):
            body = {"messages": [{"role": "user", "content": prompt}]}
        else:
            body = {"prompt": prompt}
        if self.model:
            body["model"] = self.model
        return body | {
            **full_length,
            "max_tokens": new_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


def connect(url: str, model: str | None, api_key: str | None, prompt: str, new_tokens: int) -> Endpoint:
    """Return the first route and body that the server accepts. The trial request also warms the server up."""
    if api_key and not api_key.isprintable():
        raise LoadError("The API key holds a line break or another control character")
    failures: list[tuple[str, StreamError]] = []
    for candidate in _candidate_urls(url):
        for ignores_eos in (True, False):  # ignore_eos is an extension, which a strict server refuses
            endpoint = Endpoint(candidate, model, api_key, ignores_eos)
            try:
                endpoint.generate(prompt, new_tokens)
            except StreamError as error:
                failures.append((candidate, error))
                if error.status not in BAD_BODY:
                    break
            else:
                if not ignores_eos:
                    logger.warning("The endpoint refuses ignore_eos, so its replies may be shorter than asked.")
                return endpoint
        _, last_error = failures[-1]
        if last_error.status not in NO_SUCH_ROUTE + BAD_BODY:  # then another route would fail in the same way
            break
    informative = [(tried, reason) for tried, reason in failures if reason.status not in NO_SUCH_ROUTE]
    failed_url, reason = (informative or failures)[0]
    raise LoadError(f"Cannot measure {failed_url}: {reason}")


def _candidate_urls(url: str) -> list[str]:
    """Return the URL if it names a route, and otherwise the usual routes below it."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        valid = False
    if not valid:
        raise LoadError("--url should look like http://127.0.0.1:8080/v1/completions")
    path = parts.path.rstrip("/")
    return [parts._replace(path=route).geturl() for route in ROUTES_BY_PREFIX.get(path, [path])]
