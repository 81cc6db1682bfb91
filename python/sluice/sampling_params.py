"""The settings of a request. The names and defaults are vLLM's."""

import copy
import enum
from dataclasses import dataclass, fields
from typing import Any

from . import _core
from ._bridge import logger, naming, to_json


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """A constraint on the output. Give exactly one of the first five fields, or `structural_tag`."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None

    def __post_init__(self) -> None:
        kinds = ["json", "regex", "choice", "grammar", "json_object", "structural_tag"]
        given = [kind for kind in kinds if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(kinds)}, but has {given}")


@dataclass
class RepetitionDetectionParams:
    """Ends an output when a pattern of tokens has come `min_count` times in a row."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


# These say how Python holds the results, or cannot change them here.
_NOT_FOR_THE_ENGINE = {
    "detokenize",
    "extra_args",
    "flat_logprobs",
    "output_kind",
    "skip_clone",
    "skip_reading_prefix_cache",
    "spaces_between_special_tokens",
}


@dataclass
class SamplingParams:
    """How tokens are chosen, and when an output ends. A value out of range raises ValueError.

    `temperature=0` is greedy. `max_tokens=None` runs to the end of the context. `logprobs` and
    `prompt_logprobs` are the number of alternatives to give at each position. With a `seed`, an output
    depends on nothing but the request.
    """

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    flat_logprobs: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: int | None = None
    skip_clone: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    extra_args: dict[str, Any] | None = None
    bad_words: list[str] | None = None
    skip_reading_prefix_cache: bool | None = None
    thinking_token_budget: int | None = None
    repetition_detection: RepetitionDetectionParams | None = None

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or [])
        self.stop_token_ids = [] if self.stop_token_ids is None else list(self.stop_token_ids)
        if isinstance(self.logprobs, bool):
            self.logprobs = int(self.logprobs)
        if isinstance(self.prompt_logprobs, bool):
            self.prompt_logprobs = int(self.prompt_logprobs)
        if self.extra_args:
            logger.warning("extra_args %s: no effect. sluice runs no plug-ins.", list(self.extra_args))
        with naming():
            _core.check_sampling(to_json(self._fields()))

    @classmethod
    def from_optional(cls, **values: Any) -> "SamplingParams":
        """As the constructor, but None takes a field's default. `max_tokens=None` still means no limit."""
        return cls(**{name: v for name, v in values.items() if v is not None or name == "max_tokens"})

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _fields(self) -> dict[str, Any]:
        body = {name: getattr(self, name) for name in _ENGINE_FIELDS}
        if self.logit_bias:  # JSON has no infinity, and the engine clamps to this range too
            body["logit_bias"] = {
                str(token): min(max(bias, -100), 100) for token, bias in self.logit_bias.items()
            }
        return body


_ENGINE_FIELDS = [field.name for field in fields(SamplingParams) if field.name not in _NOT_FOR_THE_ENGINE]


@dataclass
class BeamSearchParams:
    """The settings of `LLM.beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    skip_special_tokens: bool = True
    allowed_token_ids: list[int] | None = None


@dataclass
class PoolingParams:
    """`use_activation` normalises an embedding, or makes logits probabilities. `dimensions` shortens one."""

    use_activation: bool | None = None
    dimensions: int | None = None
    task: str | None = None

    def clone(self) -> "PoolingParams":
        return copy.copy(self)
