"""A user's model.py with LMI's two formatters."""

from handlers import input_formatter, output_formatter
from handlers.hosts.djl import handle  # noqa: F401


@input_formatter
def read_question(payload, tokenizer=None, **kwargs):
    if "raise" in payload:
        raise ValueError(payload["raise"])
    if "question" not in payload:
        return payload
    return {"inputs": payload["question"].strip(), "parameters": {"max_new_tokens": len(tokenizer.eos_token)}}


@output_formatter
def sign(reply):
    return [item | {"signed": True} for item in reply] if isinstance(reply, list) else reply | {"signed": True}
