"""Tiny models that say what a test wants, as far as a grammar lets them."""

import json

import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support import checkpoints
from tests.support.driving import ask, chunks_for, load

EOS = "<|endoftext|>"
VOCAB_SIZE = 288


def byte_tokenizer(special=(), added=(), merges=()):
    """Return a maker of a tokenizer with a token for each byte, so that a test cuts its text everywhere."""

    def make():
        pieces = [EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
        tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, list(merges)))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([EOS, *special])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
        return tokenizer, {"eos_token": EOS}

    return make


def load_chat_model(folder, template, special=(), added=(), merges=(), **options):
    """Load a random model, for `steer`."""
    config = checkpoints.mpt_config(vocab_size=VOCAB_SIZE, n_layers=1, max_seq_len=4096)
    checkpoints.write(folder, config, checkpoints.mpt_weights(config), byte_tokenizer(special, added, merges))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return load(folder, num_threads=1, **options)


def steer(service, text):
    """Make the model want `text` and then EOS, in the next reply. A NUL keeps its neighbours from being one token.

    When a token that it did not want is forced on it, it goes on from the same place in the text.
    """
    wanted = [token for part in text.split("\0") for token in service.vocabulary.encode(part, False)]
    blanks = [token for character in " \t\r\n" for token in service.vocabulary.encode(character, False)]
    runner = service.engine.runner
    forward = vars(runner).setdefault("unsteered", runner.forward)
    progress = {}  # how much of the text has been written up to each position

    def steered(batch):
        logits = forward(batch)
        for row, index in zip(logits, batch.sampled_rows, strict=True):
            position, token = int(batch.positions[index]), int(batch.token_ids[index])
            written = progress.get(position - 1)
            if written is not None and wanted[written : written + 1] == [token]:
                written += 1
            progress[position] = written = written or 0
            row[blanks] -= 100  # where it has no wish, it does not idle in a grammar's white space
            row[wanted[written] if written < len(wanted) else 0] += 1000
        return logits

    runner.forward = steered


def write_scripted_model(folder, template, scripts, **tokens):
    """Write a model whose position alone picks its token. `scripts` maps a prompt's length to the reply to it."""
    make_tokenizer = byte_tokenizer(**tokens)
    tokenizer, _ = make_tokenizer()
    config = checkpoints.mpt_config({"alibi": False}, d_model=VOCAB_SIZE, vocab_size=VOCAB_SIZE, n_layers=1)
    weights = {name: torch.zeros_like(tensor) for name, tensor in checkpoints.mpt_weights(config).items()}
    following = torch.zeros(config["max_seq_len"], dtype=torch.long)  # EOS, where no script says otherwise
    for prompt_length, text in scripts.items():
        token_ids = tokenizer.encode(text).ids
        following[prompt_length - 1 : prompt_length - 1 + len(token_ids)] = torch.tensor(token_ids)
    weights["transformer.wte.weight"] = torch.eye(VOCAB_SIZE)
    weights["transformer.wpe.weight"] = 100 * torch.eye(VOCAB_SIZE)[following]
    weights["transformer.norm_f.weight"] += 10
    checkpoints.write(folder, config, weights, make_tokenizer)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def events_in(chunks):
    """Return the records of a stream of server-sent events, having checked each event's name against its type."""
    records = []
    for chunk in chunks:
        assert chunk.status == 200, chunk.data
        fields = dict(line.split(": ", 1) for line in chunk.data.removesuffix("\n\n").split("\n"))
        if fields["data"] != "[DONE]":
            records.append(json.loads(fields["data"]))
            assert fields.get("event") == records[-1].get("type")
    return records


def chat_reply(service, text, **body):
    """Return the thought, the content, the calls and the finish reason. OpenAI's client must get the same streamed."""
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 400, **body}
    steer(service, text)
    whole = ChatCompletion.model_validate(ask(service, body), strict=True)
    steer(service, text)
    state = ChatCompletionStreamState()
    for event in events_in(chunks_for(service, body | {"stream": True, "stream_options": {"include_usage": True}})):
        state.handle_chunk(ChatCompletionChunk.model_validate(event, strict=True))
    streamed = state.current_completion_snapshot
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    assert _parts_of(streamed) == _parts_of(whole)
    return _parts_of(whole)


def _parts_of(completion):
    (choice,) = completion.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls, choice.finish_reason
