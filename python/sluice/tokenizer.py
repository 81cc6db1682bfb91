"""The engine's tokenizer, with the methods of transformers' that scripts use."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._bridge import naming, to_json
from .inputs import Conversation, with_image_urls

if TYPE_CHECKING:
    from ._engine import Engine


class BatchEncoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Tokenizer:
    """From `LLM.get_tokenizer`. It does not keep the model loaded, and only its chat template needs it."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = weakref.ref(engine)
        self._tokenizer: _core.Tokenizer = engine.model.tokenizer()
        self.name_or_path = engine.name
        self.model_max_length = engine.info.max_model_len
        self.chat_template = engine.info.chat_template or None
        self.special_tokens_map = engine.info.special_tokens
        self.vocab_size = self._tokenizer.size()
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")

    def _special(self, role: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(role)
        return token, None if token is None else self._tokenizer.find(token)

    def __len__(self) -> int:
        return self.vocab_size

    @property
    def all_special_ids(self) -> list[int]:
        return [token for token in range(len(self)) if self._tokenizer.is_special(token)]

    @property
    def all_special_tokens(self) -> list[str]:
        return [self._tokenizer.piece(token) for token in self.all_special_ids]

    def get_vocab(self) -> dict[str, int]:
        return {self._tokenizer.piece(token): token for token in range(len(self))}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [self._tokenizer.piece(token) for token in self.encode(text, add_special_tokens)]

    def __call__(self, text: str | Iterable[str], add_special_tokens: bool = True) -> BatchEncoding:
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return BatchEncoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(item, add_special_tokens) for item in text]
        return BatchEncoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [self._tokenizer.piece(int(token)) for token in ids]
        return self._tokenizer.piece(int(ids))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        found = self._tokenizer.find(tokens)
        return self.unk_token_id if found is None else found

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **template_variables: Any,
    ) -> Any:
        """The prompt that `LLM.chat` would make: token ids, or text with `tokenize=False`."""
        engine = self._engine()
        if engine is None:
            raise RuntimeError("apply_chat_template needs the LLM, which has been deleted")
        engine.check_chat_template(template_variables.pop("chat_template", None))
        for name in ("return_tensors", "padding", "truncation", "max_length"):
            if template_variables.pop(name, None):
                raise ValueError(f"{name} is not supported: use transformers' AutoTokenizer for that")
        fields = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": template_variables,
        }
        is_batch = bool(conversation) and isinstance(conversation[0], list | tuple)
        with naming():
            bodies = [
                {"messages": with_image_urls(one)} for one in (conversation if is_batch else [conversation])
            ]
            prompts = [engine.model.render_chat(to_json(body | fields)) for body in bodies]
        results = [ids if tokenize else text for text, ids in prompts]
        if not (tokenize and return_dict):
            return results if is_batch else results[0]
        masks = [[1] * len(ids) for ids in results]
        return BatchEncoding(
            input_ids=results if is_batch else results[0], attention_mask=masks if is_batch else masks[0]
        )
