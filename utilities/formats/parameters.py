"""The generation parameters that the formats share, under every name that clients use for them."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from utilities.errors import RequestError, validated
from utilities.formats.callers import without_caller_keys
from utilities.types import Beams, Sampling

MAX_SEQUENCES = 128
MAX_STOPS = 256
MAX_STOP_TOKENS = 4096
MAX_BAD_WORDS = 256
MAX_BIASES = 1 << 16
MAX_MODEL_NAME_LENGTH = 1024  # every chunk of a stream repeats it
NEUTRAL_WHEN_FALSE = ("watermark", "store", "use_beam_search")  # features that we lack, which clients turn off
GREEDY_BELOW = 1e-5  # a colder temperature would overflow fp32


def _refuse_boolean(value: Any) -> Any:
    """Keep pydantic from reading true and false as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_boolean)]
Number = Annotated[float, BeforeValidator(_refuse_boolean)]
ModelName = Annotated[str, Field(max_length=MAX_MODEL_NAME_LENGTH)]
# With `fail_fast`, a long list does not get an error for each of its items.
AdapterNames = str | Annotated[list[str], Field(fail_fast=True)]
Self = TypeVar("Self", bound="Parameters")


class Parameters(BaseModel):
    """The validated generation parameters of one request. docs/requests.md describes each field."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow")

    SYNONYMS: ClassVar[dict[str, str]] = {
        "adapter_id": "adapters",
        "max_tokens": "max_new_tokens",
        "max_completion_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "n": "num_return_sequences",
        "stop": "stop_sequences",
        "stopping_criteria": "stop_sequences",
        "ignore_eos": "ignore_eos_token",
    }

    max_new_tokens: Integer | None = Field(None, ge=1)
    max_length: Integer | None = Field(None, ge=1)
    min_new_tokens: Integer = Field(0, ge=0)
    min_length: Integer = Field(0, ge=0)
    truncate: Integer | None = Field(None, ge=1)
    max_time: Number | None = Field(None, gt=0)
    stop_sequences: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=MAX_STOPS)
    stop_token_ids: list[Integer] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos_token: bool = False

    do_sample: bool | None = None
    temperature: Number | None = Field(None, ge=0, le=1e6)
    top_k: Integer = Field(0, ge=-1)
    top_p: Number = Field(1, ge=0, le=1)
    min_p: Number = Field(0, ge=0, le=1)
    typical_p: Number = Field(1, gt=0, le=1)
    repetition_penalty: Number = Field(1, ge=1e-6, le=1e6)
    presence_penalty: Number = Field(0, ge=-2, le=2)
    frequency_penalty: Number = Field(0, ge=-2, le=2)
    no_repeat_ngram_size: Integer = Field(0, ge=0, le=128)
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] = {}
    bad_words: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field([], max_length=MAX_BAD_WORDS)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    num_return_sequences: Integer = Field(1, ge=1, le=MAX_SEQUENCES)
    best_of: Integer = Field(1, ge=1, le=MAX_SEQUENCES)

    num_beams: Integer = Field(1, ge=1, le=32)
    length_penalty: Number = Field(1, ge=-10, le=10)
    early_stopping: Literal[True, False, "never"] = False

    adapters: AdapterNames | None = None
    return_full_text: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool | None = None

    @field_validator("stop_sequences", mode="before")
    @classmethod
    def _list_stop_strings(cls, value: Any) -> Any:
        """Accept a lone string as well as a list, and drop empty strings, which would match at once."""
        stops = [value] if isinstance(value, str) else value
        return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, value: Any) -> Any:
        """Check the length first, which pydantic would do only after it had validated every entry."""
        if isinstance(value, dict) and len(value) > MAX_BIASES:
            raise ValueError(f"should have at most {MAX_BIASES} entries, and has {len(value)}")
        return value

    @classmethod
    def parse(cls: type[Self], body: Mapping[str, Any], prefix: str = "", **defaults: Any) -> Self:
        """Validate a client's parameters, where null and an empty list count as absent.

        An error names each key as the client spelled it, after `prefix`, which says where in the body the keys were.
        """
        values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        for key, value in body.items():
            name = cls.SYNONYMS.get(key, key)
            if value is None or value == []:
                continue
            if name in values and values[name] != value:
                raise RequestError(f"{prefix}{spellings[name]} and {prefix}{key} are the same setting, and they differ")
            values[name], spellings[name] = value, key
        parameters = validated(cls, defaults | values, prefix, spellings)
        if 1 < parameters.num_beams < parameters.sequences_per_prompt:
            raise RequestError(
                f"{prefix}num_beams: should be at least the {parameters.sequences_per_prompt} sequences asked for, "
                f"got {parameters.num_beams}"
            )
        return parameters

    def updated(self: Self, **changes: Any) -> Self:
        """Return a copy with these fields changed. They are not validated again."""
        return self.model_copy(update=changes)

    def with_sampling_by_default(self: Self) -> Self:
        """Turn sampling on, unless the client set `do_sample` or asked for a beam search."""
        if self.do_sample is None and self.num_beams == 1:
            return self.updated(do_sample=True)
        return self

    def with_sampling_defaults(self: Self, defaults: Mapping[str, Any]) -> Self:
        """Fill in the values that the client left out, if the request samples."""
        if not self.is_sampling:
            return self
        return self.updated(**{key: value for key, value in defaults.items() if key not in self.model_fields_set})

    @property
    def unknown(self) -> dict[str, Any]:
        """The keys that the client sent and that nothing reads, with their values."""
        return without_caller_keys(self.model_extra or {})

    @property
    def ineffective_keys(self) -> list[str]:
        """The keys that were set but matter only to a beam search or to ranking, which the request does not use."""
        if self.num_beams > 1:
            return []
        keys = []
        if self.length_penalty != 1 and not self.needs_ranking:
            keys.append("length_penalty")
        if self.early_stopping:
            keys.append("early_stopping")
        return keys

    @property
    def sequences_per_prompt(self) -> int:
        return max(self.num_return_sequences, self.best_of)

    @property
    def needs_ranking(self) -> bool:
        """Whether more sequences are sampled than are returned. A beam search ranks its own results."""
        return self.best_of > self.num_return_sequences and self.num_beams == 1

    @property
    def is_sampling(self) -> bool:
        """Whether tokens are sampled, and not chosen greedily.

        Unless `do_sample` decides it, any setting that only makes sense when sampling turns sampling on.
        """
        if self.temperature is not None and self.temperature < GREEDY_BELOW:
            return False
        if self.do_sample is not None:
            return self.do_sample
        return (
            self.temperature is not None
            or self.top_k > 0
            or self.min_p > 0
            or self.top_p < 1
            or self.typical_p < 1
            or self.sequences_per_prompt > self.num_beams
        )

    def beams(self) -> Beams | None:
        """Return a new beam search for one prompt, or None if the request uses none."""
        if self.num_beams == 1:
            return None
        return Beams(self.num_beams, self.length_penalty, self.early_stopping)

    def sampling(self, sequence_number: int, banned_sequences: tuple[tuple[int, ...], ...] = ()) -> Sampling:
        """Return the engine's settings for one of a prompt's sequences. Each draws its own random numbers.

        `banned_sequences` are the tokens of `bad_words`.
        """
        return Sampling(
            temperature=(self.temperature or 1.0) if self.is_sampling else 0.0,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            logit_bias=self.logit_bias,
            banned_sequences=banned_sequences,
            seed=None if self.seed is None else (self.seed % 2**64, sequence_number),
        )


def refuse_if_set(given: Mapping[str, Any], keys: Iterable[str]) -> None:
    """Refuse a request that sets any of these unsupported keys.

    These keys change the output, so ignoring them would give a wrong answer that looks right.
    """
    for key in keys:
        if given.get(key):
            raise RequestError(f"{key}: not supported here, got {reprlib.repr(given[key])}")


def keys_to_report(unknown: Mapping[str, Any]) -> list[str]:
    """Return the unknown keys that the client should be told had no effect."""
    return [key for key, value in unknown.items() if not (value is False and key in NEUTRAL_WHEN_FALSE)]
