"""Say that a request does not fit the context, in the words of each format's own provider.

Agents recover from this error by dropping old turns or by asking for a shorter reply, and they recognise it by its
words. So these phrases are part of the formats. Even a code is repeated in the message, because DJL may pass on nothing
else. Each function leaves the message of any other error as it is.
"""

from __future__ import annotations

from utilities.errors import ContextOverflowError, RequestError

OPENAI_CODE = "context_length_exceeded"


def in_openai_words(error: RequestError) -> str:
    """LangChain and Strands look for the code. LiteLLM looks for the first words, or on SageMaker for TGI's."""
    if not isinstance(error, ContextOverflowError):
        return str(error)
    limit = error.context_length
    return f"This model's maximum context length is {limit} tokens ({OPENAI_CODE}). {in_tgi_words(error)}"


def is_openai_overflow(reply: str) -> bool:
    """Whether the JSON of an error's reply has OpenAI's code. A message that quotes the code has its quotes escaped."""
    return f'"code": "{OPENAI_CODE}"' in reply


def in_anthropic_words(error: RequestError) -> str:
    """Claude Code reads the counts from the start of either message, to shorten its conversation or its `max_tokens`.

    LangChain and Strands know only "prompt is too long:", so the second message has that too.
    """
    if not isinstance(error, ContextOverflowError):
        return str(error)
    prompt_tokens, new_tokens, limit = error.prompt_tokens, error.new_tokens, error.context_length
    if new_tokens is None:
        longest = min(limit, prompt_tokens - 1)  # a prompt that fills the context leaves no room for a reply
        return f"prompt is too long: {prompt_tokens} tokens > {longest} maximum. {error}"
    return (
        f"input length and `max_tokens` exceed context limit: {prompt_tokens} + {new_tokens} > {limit}. "
        f"For such a reply the prompt is too long: shorten it, or lower `max_tokens` to {limit - prompt_tokens}"
    )


def in_tgi_words(error: RequestError) -> str:
    """LiteLLM looks for these in the errors of a SageMaker endpoint."""
    if not isinstance(error, ContextOverflowError):
        return str(error)
    return f"{error} (`inputs` tokens + `max_new_tokens` must be <= {error.context_length})"
