"""Write pooled hidden states in parts. A part is whole or absent, so a rerun takes up where a kill left off."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from handlers.dataset_map.models import load_model, tokenizer_of
from handlers.dataset_map.server import InferenceServer
from handlers.dataset_map.texts import read_texts
from utilities.checkpoint.files import read_json, weight_files
from utilities.distributed.launcher import RankInfo, launched_rank
from utilities.errors import LoadError
from utilities.files import sha256_of
from utilities.model.transformers_model import stated_positions
from utilities.model_source import checkpoint_folder
from utilities.settings import Settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DESCRIPTION = "map.json"
ALONE = RankInfo(0, 1, 0, 1)


@dataclass(frozen=True)
class Job:
    """All that decides the output."""

    model: str
    layers: list[int]
    pooling: str
    max_length: int | None
    part_rows: int


def write_hidden_states(
    job: Job, data: Path, column: str, out: Path, server_options: dict[str, Any], progress: Callable[..., Any]
) -> dict[str, Any]:
    """Returns the folder's description. Under a launcher, each rank takes every nth part."""
    digest, rows = hashlib.sha256(), 0
    for text in read_texts(data, column):  # so a bad line is found before hours of work, and not after
        digest.update(json.dumps(text).encode())
        rows += 1
    if not rows:
        raise LoadError(f"{data} holds no texts")
    files = [f"part-{number:05}.safetensors" for number in range(-(-rows // job.part_rows))]
    description = {
        "format_version": FORMAT_VERSION,
        **asdict(job),
        "rows": rows,
        "texts_sha256": digest.hexdigest(),
        "weights_sha256": _digest_of_weights(job.model),
        "parts": files,
    }
    _check_that_it_is_ours(out, description)

    place = launched_rank() or ALONE
    todo = {number for number in range(place.rank, len(files), place.size) if not (out / files[number]).exists()}
    if not todo:
        return description
    model = load_model(job.model, with_head=False)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    _check_layers(job.layers, model.config.get_text_config().num_hidden_layers)
    _write(out / DESCRIPTION, json.dumps(description, indent=1).encode(), place)
    numbers = [
        row for part in sorted(todo) for row in range(part * job.part_rows, min((part + 1) * job.part_rows, rows))
    ]
    texts = (text for row, text in enumerate(read_texts(data, column)) if row // job.part_rows in todo)
    with InferenceServer(model, **server_options) as server:
        results = server.imap(
            partial(_pooled, job.layers, job.pooling), _encoded(texts, model, job.max_length), progress=False
        )
        pairs = zip(numbers, progress(results, total=len(numbers)), strict=True)
        for part in sorted(todo):
            its_rows, states = zip(*islice(pairs, job.part_rows), strict=True)
            _write(
                out / files[part], save({"rows": torch.tensor(its_rows), "hidden_states": torch.stack(states)}), place
            )
    return description


def _digest_of_weights(model: str) -> str:
    """A name or a path stays the same when the model is trained again."""
    return sha256_of(weight_files(checkpoint_folder(Settings(model_id=model))))


def _pooled(layers: Sequence[int], pooling: str, output: Any) -> torch.Tensor:
    states = torch.cat([output.hidden_states[layer] for layer in layers]).float()  # [layers, tokens, hidden]
    return states.mean(dim=1) if pooling == "mean" else states[:, {"first": 0, "last": -1}[pooling]]


def _encoded(texts: Iterator[str], model: Any, max_length: int | None) -> Iterator[Any]:
    tokenizer, cut = tokenizer_of(model), 0
    if tokenizer is None:
        raise LoadError(f"{model.name_or_path} has no tokenizer.json")
    positions = stated_positions(model.config) or tokenizer.model_max_length
    if max_length and max_length > (stated_positions(model.config) or max_length):
        raise LoadError(f"--max-length is {max_length}, but the model has only {positions} positions")
    limit = max_length or min(positions, tokenizer.model_max_length, 1 << 20)
    for text in texts:
        encoding = tokenizer(text, truncation=True, max_length=limit)
        cut += bool(encoding.encodings[0].overflowing)
        yield encoding
    if cut:
        logger.warning("%d texts were cut to their first %d tokens.", cut, limit)


def _check_layers(layers: Sequence[int], count: int) -> None:
    if wrong := [layer for layer in layers if not -count - 1 <= layer <= count]:
        raise LoadError(f"--layers: should be 0 (the embeddings) to {count}, or count back from -1, got {wrong[0]}")


def _check_that_it_is_ours(out: Path, description: dict[str, Any]) -> None:
    if (out / DESCRIPTION).is_file():
        stored = read_json(out / DESCRIPTION)
        if changed := [key for key in description if stored.get(key) != description[key]]:
            raise LoadError(
                f"{out} holds a run with another {' and '.join(changed)}. Write somewhere else, or delete it"
            )
    elif out.is_file() or any(path.name != DESCRIPTION for path in out.glob("[!.]*")):  # another rank may be writing it
        raise LoadError(f"{out} exists, and is not an earlier run's folder. Write somewhere else")


def _write(file: Path, content: bytes, place: RankInfo) -> None:
    draft = file.with_name(f".partial-{place.rank}")  # one name, so a killed run's is overwritten
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(file)
    except OSError as error:
        raise LoadError(f"{file} was not written: {error}. The parts before it are kept") from error
