"""Write the pooled hidden states of a file's texts, for `djl-llm map`.

The output is a folder of parts. A part is either whole or absent, so a rerun resumes where a killed run stopped.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from handlers.dataset_map.models import load_transformers_model, tokenizer_of
from handlers.dataset_map.server import InferenceServer
from handlers.dataset_map.texts import read_texts
from utilities.checkpoint.files import TOKENIZER_FILES, read_json, weight_files
from utilities.distributed.launcher import launched_rank
from utilities.errors import LoadError
from utilities.fallback.model import stated_positions
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings
from utilities.system.files import sha256_of

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DRAFT_PREFIX = ".partial-"
DESCRIPTION_FILE = "map.json"
CONFIG_FILES = ("config.json", *TOKENIZER_FILES)  # patterns for all that decides the output beside the weights
MAX_TOKENS = 1 << 20  # a tokenizer that has no limit states one that is too large to truncate to


@dataclass(frozen=True)
class MapJob:
    """The arguments that decide the output. They are stored with it, and a rerun must have the same."""

    model: str
    layers: list[int]
    pooling: str
    max_length: int | None
    part_rows: int


def write_hidden_states(
    job: MapJob, data: Path, column: str, out: Path, server_options: dict[str, Any], progress: Callable[..., Any]
) -> dict[str, Any]:
    """Write the parts that `out` lacks, and return its description. Each of a launcher's n ranks takes every nth."""
    description = _describe_run(job, data, column)
    _check_resumable(out, description)

    launched = launched_rank()
    rank, world_size = (launched.rank, launched.size) if launched else (0, 1)
    _remove_abandoned_drafts(out, rank, world_size)
    files = [out / name for name in description["parts"]]
    missing_parts = {part for part in range(rank, len(files), world_size) if not files[part].exists()}
    if not missing_parts:
        return description

    model = load_transformers_model(job.model, with_head=False)
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    _check_layers(job.layers, model.config.get_text_config().num_hidden_layers)
    tokenizer = tokenizer_of(model)
    if tokenizer is None:
        raise LoadError(f"{model.name_or_path} has no tokenizer.json")
    limit = _token_limit(model, tokenizer, job.max_length)
    _write_atomically(out / DESCRIPTION_FILE, json.dumps(description, indent=1).encode(), rank)

    rows = [row for row in range(description["rows"]) if row // job.part_rows in missing_parts]
    texts = (text for row, text in enumerate(read_texts(data, column)) if row // job.part_rows in missing_parts)
    were_cut: deque[bool] = deque()  # for each text that has been tokenized and not yet written
    cut_count = 0
    with InferenceServer(model, **server_options) as server:
        pool = partial(_pool_hidden_states, job.layers, job.pooling)
        results = server.imap(pool, _tokenize(texts, tokenizer, limit, were_cut), progress=False)
        rows_with_states = zip(rows, progress(results, total=len(rows)), strict=True)
        for part in sorted(missing_parts):
            part_rows, states = zip(*islice(rows_with_states, job.part_rows), strict=True)
            _check_finite(part_rows, states)
            truncated = torch.tensor([were_cut.popleft() for _ in part_rows])
            tensors = {"rows": torch.tensor(part_rows), "hidden_states": torch.stack(states), "truncated": truncated}
            _write_atomically(files[part], save(tensors), rank)
            cut_count += int(truncated.sum())
        next(rows_with_states, None)  # lets the progress bar come to its end
    if cut_count:
        logger.warning(
            "%d texts were cut to their first %d tokens. The parts' `truncated` marks them.", cut_count, limit
        )
    return description


def _describe_run(job: MapJob, data: Path, column: str) -> dict[str, Any]:
    """Return the contents of map.json. All the texts are read, so a bad line is found before hours of work."""
    texts_digest = hashlib.sha256()
    row_count = 0
    for text in read_texts(data, column):
        texts_digest.update(json.dumps(text).encode())
        row_count += 1
    if row_count == 0:
        raise LoadError(f"{data} holds no texts")
    # The model's name or path does not identify it: that stays the same when it is trained again.
    folder = checkpoint_folder(Settings(model_id=job.model))
    config_files = {file for pattern in CONFIG_FILES for file in folder.glob(pattern) if file.is_file()}
    return {
        "format_version": FORMAT_VERSION,
        **asdict(job),
        "rows": row_count,
        "texts_sha256": texts_digest.hexdigest(),
        "weights_sha256": sha256_of(weight_files(folder)),
        "config_sha256": sha256_of(sorted(config_files)),
        "parts": [f"part-{part:05}.safetensors" for part in range(math.ceil(row_count / job.part_rows))],
    }


def _check_resumable(out: Path, description: dict[str, Any]) -> None:
    """Refuse an output folder that holds anything but an earlier run of the same job."""
    if (out / DESCRIPTION_FILE).is_file():
        # An earlier version's description has no digest of the config.
        stored = {"config_sha256": description["config_sha256"]} | read_json(out / DESCRIPTION_FILE)
        if changed := [key for key in description if stored.get(key) != description[key]]:
            raise LoadError(
                f"{out} holds a run with another {' and '.join(changed)}. Write somewhere else, or delete it"
            )
        return
    # Another rank may be writing a hidden draft of the description, or may just have finished it.
    if out.is_file() or any(path.name != DESCRIPTION_FILE for path in out.glob("[!.]*")):
        raise LoadError(f"{out} exists, and is not an earlier run's folder. Write somewhere else")


def _check_layers(layers: Sequence[int], layer_count: int) -> None:
    state_count = layer_count + 1  # with the embeddings
    for layer in layers:
        if layer not in range(-state_count, state_count):
            raise LoadError(
                f"--layers: should be 0 (the embeddings) to {layer_count}, or count back from -1, got {layer}"
            )


def _token_limit(model: Any, tokenizer: Any, max_length: int | None) -> int:
    """Return `max_length`, or else what the model and its tokenizer allow."""
    positions = stated_positions(model.config.get_text_config())
    if max_length and positions and max_length > positions:
        raise LoadError(f"--max-length is {max_length}, but the model has only {positions} positions")
    limit: int = max_length or min(positions or MAX_TOKENS, tokenizer.model_max_length, MAX_TOKENS)
    return limit


def _tokenize(texts: Iterator[str], tokenizer: Any, limit: int, were_cut: deque[bool]) -> Iterator[Any]:
    """Yield each text's encoding, truncated to `limit`, and note in `were_cut` whether that cut it."""
    for text in texts:
        encoding = tokenizer(text, truncation=True, max_length=limit)
        were_cut.append(bool(encoding.encodings[0].overflowing))
        yield encoding


def _check_finite(rows: Sequence[int], states: Sequence[torch.Tensor]) -> None:
    for row, row_states in zip(rows, states, strict=True):
        if not row_states.isfinite().all():
            raise LoadError(f"Row {row}'s hidden states are not finite. If the model overflowed, use a copy in fp32")


def _pool_hidden_states(layers: Sequence[int], pooling: str, output: Any) -> torch.Tensor:
    """Reduce one record's hidden states to [layers, hidden]."""
    states = torch.cat([output.hidden_states[layer] for layer in layers]).float()  # [layers, tokens, hidden]
    if pooling == "mean":
        return states.mean(dim=1)
    return states[:, 0] if pooling == "first" else states[:, -1]


def _remove_abandoned_drafts(out: Path, rank: int, world_size: int) -> None:
    """Remove a killed run's drafts: that of this rank, and those of the ranks that this run does not have."""
    for draft in out.glob(f"{DRAFT_PREFIX}*"):
        writer = draft.name.removeprefix(DRAFT_PREFIX)
        if writer.isdecimal() and int(writer) % world_size == rank:
            with suppress(OSError):
                draft.unlink()


def _write_atomically(file: Path, content: bytes, rank: int) -> None:
    draft = file.with_name(f"{DRAFT_PREFIX}{rank}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())  # or a crash of the machine could leave an empty part, which a rerun would keep
        draft.replace(file)
    except OSError as error:
        raise LoadError(f"{file} was not written: {error}. The parts before it are kept") from error
