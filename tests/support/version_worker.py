"""Serve each checkpoint in a folder under this Python's transformers, and write what it answers beside it."""

import json
import logging
import sys
from logging.handlers import BufferingHandler
from pathlib import Path

from tests.support.driving import generate, load
from utilities.errors import LoadError

TEXT = "my garden has a red fox, and we are living in the city. " * 2
AWKWARD_TEXTS = [TEXT, " a  b", "a\n\nb ", "12345 é 🦊", "a , b 's .", "a<extra>b"]
NEW_TOKENS = 4


def observe(folder):
    """Return what a user would see of this checkpoint, or the reason that it is refused."""
    log = BufferingHandler(capacity=1000)
    logging.getLogger("utilities").addHandler(log)
    try:
        service = load(folder, dtype="fp32", attention_backend="torch", max_model_len=128, kv_cache_tokens=128)
    except LoadError as error:
        return {"error": str(error)}
    finally:
        logging.getLogger("utilities").removeHandler(log)
    has_encoder = bool(getattr(service.backend, "decoder_start", ()))
    details = generate(service, TEXT, max_new_tokens=NEW_TOKENS, decoder_input_details=not has_encoder)["details"]
    service.close()
    tokens = [*(details.get("prefill") or []), *details["tokens"]]
    encoded = [list(service.vocabulary.encode(text)) for text in AWKWARD_TEXTS]
    return {
        "is_tuned": service.spec is not None,
        "log": "\n".join(record.getMessage() for record in log.buffer),
        "ids": [token["id"] for token in tokens],
        "log_probs": [token["log_prob"] for token in tokens[0 if has_encoder else 1 :]],
        "encoded": encoded,
        "decoded": service.vocabulary.backend.decode(encoded[0]),
        "special_tokens": sorted(service.tokenizer.all_special_tokens),
        "templates": [service.model_info.chat_template.source(with_tools) for with_tools in (False, True)],
    }


if __name__ == "__main__":
    for folder in Path(sys.argv[1]).iterdir():
        (folder / "observed.json").write_text(json.dumps(observe(folder)))
