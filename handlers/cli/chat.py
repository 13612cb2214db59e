"""Define `djl-llm chat`, a conversation in the terminal with a model in this process."""

from __future__ import annotations

from typing import Annotated

import typer

from handlers.cli import generation_flags as flags
from handlers.cli.common import Model, Options, TensorParallel
from handlers.cli.options import gather_properties


def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    max_new_tokens: flags.MaxNewTokens = None,
    stop: flags.Stop = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    seed: flags.Seed = None,
    temperature: flags.SamplingNumber = None,
    top_k: flags.SamplingInteger = None,
    top_p: flags.SamplingNumber = None,
    min_p: flags.SamplingNumber = None,
    adapter: flags.Adapter = None,
    tensor_parallel: TensorParallel = None,
    options: Options = None,
) -> None:
    """Talk with MODEL in this process. Ctrl-C stops a reply, and Ctrl-D leaves."""
    parameters = flags.checked_parameters(
        max_new_tokens=max_new_tokens,
        stop=stop,
        repetition_penalty=repetition_penalty,
        seed=seed,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        adapters=flags.ADAPTER_NAME if adapter else None,
    )
    adapters = [f"{flags.ADAPTER_NAME}={adapter}"] if adapter else []
    properties = gather_properties(model, options, adapters, tensor_parallel)

    from handlers.cli.chat_session import ChatSession  # imports torch, which is slow

    ChatSession(properties, parameters, system).run()
