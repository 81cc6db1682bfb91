"""The forms that a prompt may take, and their fields in a request."""

import base64
import io
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, TypeVar

T = TypeVar("T")


class _PromptOptions(TypedDict, total=False):
    cache_salt: str  # prompts with different salts share no cached prefix


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class LoRARequest:
    """An adapter in a folder or on the hub. It is loaded on first use."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None

    def __post_init__(self) -> None:
        if not self.lora_path:
            raise ValueError(f"lora_path must be a folder or a hub id, but is {self.lora_path!r}")


def as_list(prompts: Any, argument: str = "prompts") -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes) or not hasattr(prompts, "__iter__"):
        raise ValueError(f"{argument} must be a prompt or a list of prompts, but is {prompts!r:.80}")
    items = list(prompts)
    return [items] if items and isinstance(items[0], numbers.Integral) else items


def for_each(value: Any, count: int, argument: str, kind: type[T], default: T | None) -> Sequence[Any]:
    """A setting that is given once, or once for each prompt."""
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise ValueError(f"{argument} has {len(values)} items, but there are {count} prompts")
    for item in values:
        if item is not None and not isinstance(item, kind):
            raise ValueError(f"{argument} must be of type {kind.__name__}, but is {item!r:.80}")
    return [default if item is None else item for item in values]


def prompt_fields(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, Mapping):
        if isinstance(prompt, bytes) or not hasattr(prompt, "__iter__"):
            raise ValueError(f"a prompt must be text, token ids or a dict, but is {prompt!r:.80}")
        return {"prompt_token_ids": prompt}
    fields = {key: value for key, value in prompt.items() if value is not None}
    if fields.pop("multi_modal_data", None):
        raise ValueError("multi_modal_data is not supported: give images to chat(), as parts of a message")
    if fields.pop("type", "token") not in ("token", "text"):
        raise ValueError(f"a prompt of type {prompt['type']!r} is not supported")
    if unknown := fields.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise ValueError(f"a prompt's key {min(unknown)!r} is not supported")
    if "prompt_token_ids" in fields:  # the text is then only a label
        fields.pop("prompt", None)
    elif "prompt" not in fields:
        raise ValueError("a prompt's dict needs the key 'prompt' or 'prompt_token_ids'")
    return fields


def prompt_text(prompt: Any) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def tokenization_fields(tokenization_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    fields = dict(tokenization_kwargs or {})
    max_length = fields.pop("max_length", None)
    if fields.pop("truncation", max_length is not None) not in (None, False, "do_not_truncate"):
        fields.setdefault("truncate_prompt_tokens", -1 if max_length is None else max_length)
        fields.setdefault("truncation_side", "right")
    known = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
    if unknown := fields.keys() - known:
        raise ValueError(f"tokenization_kwargs has {min(unknown)!r}, which is not one of {sorted(known)}")
    return fields


def _with_image_url(part: Any) -> Any:
    if not isinstance(part, Mapping) or "image_pil" not in part:
        return part
    image = part["image_pil"]
    if not hasattr(image, "save"):
        raise ValueError(f"image_pil must be a PIL image, but is {image!r:.80}")
    png = io.BytesIO()
    (image if image.mode in ("RGB", "RGBA", "L", "P") else image.convert("RGB")).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def with_image_urls(conversation: Any) -> Any:
    """The conversation, with each of vLLM's `image_pil` parts as a data URL."""
    if not isinstance(conversation, Sequence) or isinstance(conversation, str):
        return conversation  # the engine refuses it by name
    return [
        {**message, "content": [_with_image_url(part) for part in message["content"]]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list)
        else message
        for message in conversation
    ]
