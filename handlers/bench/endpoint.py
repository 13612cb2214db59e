"""Find out, from its URL and a trial request, how to ask an endpoint for a stream."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from handlers.bench.streams import Reply, ReplyError, stream
from utilities.errors import LoadError

logger = logging.getLogger(__name__)

# Where to look when a URL stops short of a route.
ROUTES_UNDER = {"": ("/v1/completions", "/invocations"), "/v1": ("/v1/completions",)}
NO_SUCH_ROUTE = (404, 405)
BAD_BODY = (400, 422, 424)


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    ignores_eos: bool = True

    def generate(self, prompt: str, new_tokens: int) -> Reply:
        return stream(self.url, self._body(prompt, new_tokens), self.api_key)

    def _body(self, prompt: str, new_tokens: int) -> dict[str, Any]:
        path = urlsplit(self.url).path
        full_length = {"ignore_eos": True} if self.ignores_eos else {}
        if not path.endswith("/completions"):
            return {"inputs": prompt, "parameters": {"max_new_tokens": new_tokens, **full_length}, "stream": True}
        chat = path.endswith("/chat/completions")
        return {
            **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
            **({"model": self.model} if self.model else {}),
            **full_length,
            "max_tokens": new_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


def connect(url: str, model: str | None, api_key: str | None, prompt: str, new_tokens: int) -> Endpoint:
    """The trial request also warms the server up."""
    if api_key and not api_key.isprintable():
        raise LoadError("The API key holds a line break or another control character")
    failures: list[tuple[str, ReplyError]] = []
    for candidate in _candidates(url):
        for ignores_eos in (True, False):  # it is an extension, which a strict server refuses
            endpoint = Endpoint(candidate, model, api_key, ignores_eos)
            try:
                endpoint.generate(prompt, new_tokens)
            except ReplyError as error:
                failures.append((candidate, error))
                if error.status not in BAD_BODY:
                    break
            else:
                if not ignores_eos:
                    logger.warning("The endpoint refuses ignore_eos, so its replies may be shorter than asked.")
                return endpoint
        if failures[-1][1].status not in NO_SUCH_ROUTE + BAD_BODY:
            break
    tried, reason = min(failures, key=lambda failure: failure[1].status in NO_SUCH_ROUTE)  # the first that says more
    raise LoadError(f"Cannot measure {tried}: {reason}")


def _candidates(url: str) -> list[str]:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        valid = False
    if not valid:
        raise LoadError("--url should look like http://127.0.0.1:8080/v1/completions")
    path = parts.path.rstrip("/")
    return [parts._replace(path=route).geturl() for route in ROUTES_UNDER.get(path, [path])]
