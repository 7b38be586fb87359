"""Renders a conversation with a chat template, and finds the tokens of the assistant's turns.

Few templates mark those. So each turn is rendered once more with other content: what differs is
that turn's text, whatever the template does to it or to the turns before.
"""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.models.huggingface import files as hf_files
from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.formats import Conversation, Message
from shoal.trainer.data.files import missing
from shoal.trainer.data.streams import read_text
from shoal.trainer.data.tokenizer import load_tokenizer

TEMPLATE_FILE = "chat_template.jinja"
_GENERATION_FILE = "generation_config.json"
_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_OTHER_CONTENT = "\U0010fffd"  # a private character


def _common(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (of characters)


def _own_template(name: str | None, files: dict[str, str | None]) -> str | None:
    if name in (None, "bytes"):
        return None
    local = Path(str(name)).expanduser()
    texts = hf_files.read_texts(str(local.parent if local.is_file() else name), [TEMPLATE_FILE])
    stated = json.loads(files.get("tokenizer_config.json") or "{}").get("chat_template")
    if isinstance(stated, list):
        stated = next((each["template"] for each in stated if each["name"] == "default"), None)
    return texts.get(TEMPLATE_FILE) or stated


class ChatTemplate:
    """A tokenizer and its template: the one in `file`, or else its own, or else a plain one."""

    def __init__(self, tokenizer: str | None, file: str | None) -> None:
        try:
            from transformers.utils.chat_template_utils import render_jinja_template
        except ImportError:
            raise ShoalError(
                "data=chat needs transformers.\nRun pip install 'transformers>=5'."
            ) from None
        self._render, self.tokenizer = render_jinja_template, load_tokenizer(tokenizer)
        if file is None:
            text = _own_template(tokenizer, self.tokenizer.files)
        elif (path := Path(file).expanduser()).is_file():
            text = "".join(read_text(path, None, lambda _: None)).removeprefix("\ufeff")
        else:
            raise missing(file, "data.template")
        self.is_plain = text is None
        self.text = text or "{{ bos_token }}" * bool(self.tokenizer.begin) + _PLAIN

    def render(self, messages: list[Message], tools: Any = None, to_answer: bool = False) -> str:
        options = {"tools": tools, "chat_template": self.text, "add_generation_prompt": to_answer}
        try:
            return str(self._render([messages], **options, **self.tokenizer.special_tokens)[0][0])
        except Exception as error:  # a template can raise anything
            raise ShoalError(
                f"The chat template fails: {error!s:.200}\n"
                "Mend the conversation, or name another template as data.template."
            ) from error

    def _span(self, conversation: Conversation, place: int, text: str) -> tuple[int, int]:
        """Where one message's own text is, within the `text` of the conversation."""
        messages, _, tools = conversation
        replaced = {"role": "assistant", "content": _OTHER_CONTENT}
        other = self.render([*messages[:place], replaced, *messages[place + 1 :]], tools)
        if calls := messages[place].get("tool_calls"):
            name = str(calls[0]["function"].get("name"))
            if name not in text[_common(text, other) :]:
                raise ShoalError(
                    "The chat template leaves tool calls out.\nName another as data.template."
                )
        if other == text:
            raise ShoalError(
                "The chat template leaves an answer out.\nName another as data.template."
            )
        start = _common(text, other)
        end = len(text) - _common(text[start:][::-1], other[start:][::-1])
        # What the template puts between the prompt and the content is the model's to write too.
        prompt = self.render(messages[:place], tools, to_answer=True) if place else None
        return min(start, len(prompt)) if prompt and text.startswith(prompt) else start, end

    def encode(self, conversation: Conversation) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns the tokens, and which of them are the answers', with the token that ends each."""
        text = self.render(conversation.messages, conversation.tools)
        tokens, (starts, ends) = self.tokenizer.encode_with_offsets(text)
        trained = np.zeros(len(tokens), bool)
        for place in conversation.answers:
            start, end = self._span(conversation, place, text)
            first, after = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
            rest = (i for i in range(after, len(tokens)) if text[starts[i] : ends[i]].strip())
            special, following = self.tokenizer.special_ids, next(rest, None)
            has_end = after > first and tokens[after - 1] in special  # one of its own
            if following and tokens[following] in special and not has_end:
                after = np.intp(following + 1)
            trained[first:after] = True
        trained[:1] = False  # nothing predicts it
        return tokens, trained

    def prompt(self, messages: list[Message], tools: Any = None) -> list[int]:
        """The tokens after which the assistant answers."""
        text = self.render(messages, tools, to_answer=True)
        return list(map(int, self.tokenizer.encode_with_offsets(text)[0]))

    def drops_text(self, conversation: Conversation) -> bool:
        """Whether a message is not all there, as when a template removes earlier reasoning."""
        text = "".join(self.render(conversation.messages, conversation.tools).split())
        own = (
            m["content"] for m in conversation.messages if m["role"] != "tool"
        )  # it may be escaped
        return any("".join(content.split()) not in text for content in own)

    @functools.cached_property
    def end(self) -> set[int]:
        """The special token that ends an answer, if there is one."""
        messages = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        tokens, trained = self.encode(Conversation(messages, [1]))
        return set(tokens[trained][-1:].tolist()) & self.tokenizer.special_ids

    def ends(self) -> set[int]:
        """The tokens that end generation. A base model's own may not be the template's."""
        return self.tokenizer.ends | self.end

    def files(self) -> dict[str, str | None]:
        """The texts by which transformers renders the same prompts, and stops where Shoal does."""
        files = self.tokenizer.files | {TEMPLATE_FILE: self.text}
        settings = json.loads(files.get(_GENERATION_FILE) or "{}")
        if self.end and not self.end <= set(np.ravel(settings.get("eos_token_id")).tolist()):
            files[_GENERATION_FILE] = json.dumps(settings | {"eos_token_id": sorted(self.ends())})
        return files

    def notices(self) -> Iterator[str]:
        if self.is_plain:
            yield "The tokenizer has no chat template, so a plain one is used; see data.template."
        if not self.end:
            yield (
                "No special token of this tokenizer ends the template's answers, so the model does "
                "not learn to stop. In data.template, put {{ eos_token }} after an answer."
            )
