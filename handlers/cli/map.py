"""Define `djl-llm map`, which writes a model's hidden states for a file of texts."""

from __future__ import annotations

import enum
import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from handlers.cli.common import AsJson, Model, console
from utilities.errors import LoadError


class Pooling(str, enum.Enum):
    mean = "mean"
    last = "last"
    first = "first"


def map_texts(
    model: Model,
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="Text with one record per line, .jsonl, .csv or .parquet.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write, or to go on with.")],
    column: Annotated[str, typer.Option(help="The column or key that holds the text.")] = "text",
    layers: Annotated[str, typer.Option(help="Such as 0,6,-1. 0 is the embeddings and -1 the last layer.")] = "-1",
    pooling: Annotated[Pooling, typer.Option(help="Over a text's tokens.")] = Pooling.mean,
    max_length: Annotated[int | None, typer.Option(min=1, help="Texts are cut to it. Default: the model's.")] = None,
    part_rows: Annotated[int, typer.Option(min=1, help="Rows per file, which is the most that a kill loses.")] = 4096,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: every GPU with room, else 1 on the CPU.")] = None,
    fsdp: Annotated[bool, typer.Option("--fsdp", help="Shard the model between the workers.")] = False,
    cpu_offload: Annotated[bool, typer.Option("--cpu-offload", help="Use FSDP, with the shards in RAM.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write MODEL's pooled hidden states for each text of DATA."""
    try:
        layer_indices = [int(layer) for layer in layers.split(",")]
    except ValueError:
        raise typer.BadParameter(f"expected numbers and commas, got {layers!r}", param_hint="--layers") from None

    # These import torch.
    from handlers.dataset_map.hidden_states import MapJob, write_hidden_states
    from handlers.dataset_map.pool import WorkerError

    server_options = {"num_workers": workers or -1, "fsdp": fsdp or cpu_offload, "cpu_offload": cpu_offload}
    progress = partial(track, description="Mapping", console=console, transient=True, disable=not console.is_terminal)
    model_id = str(Path(model).resolve()) if Path(model).is_dir() else model
    job = MapJob(
        model=model_id, layers=layer_indices, pooling=pooling.value, max_length=max_length, part_rows=part_rows
    )
    try:
        description = write_hidden_states(job, data, column, out, server_options, progress)
    except WorkerError as error:
        raise LoadError(f"{error}. Run the same command to go on from the last part") from None
    written = [part for part in description["parts"] if (out / part).exists()]
    console.print(f"{out} has {len(written)} of {len(description['parts'])} parts, for {description['rows']} rows.")
    if as_json:
        print(json.dumps(description, indent=1))
