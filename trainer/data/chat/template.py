"""Has transformers render and tokenise a conversation, and marks the tokens that are trained on."""

import contextlib
import json
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.formats import MAX_CHARACTERS, Conversation
from shoal.trainer.data.chat.messages import Message
from shoal.trainer.data.chat.spellings import Rendered, best_rendering
from shoal.trainer.data.chat.turns import Turns
from shoal.trainer.data.files import missing
from shoal.trainer.data.reading import Reading
from shoal.trainer.data.tokenizer import GENERATION_FILE, load_tokenizer

TEMPLATE_FILE = "chat_template.jinja"
_PLAIN = (
    "{% for message in messages %}{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Encoded(NamedTuple):
    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]
    ends: list[int]  # of each answer, in tokens
    lost: str | None  # what the template never writes, such as "the content of message 3"
    passed: bool  # whether it leaves out earlier reasoning


class ChatTemplate:
    """A tokenizer and its template: the one in `file`, or else its own, or else a plain one."""

    def __init__(self, tokenizer: str | None, file: str | None) -> None:
        self.name, self.tokenizer = tokenizer, load_tokenizer(tokenizer)
        self._library = library = self.tokenizer.library
        if file is not None:
            if not (path := Path(file).expanduser()).is_file():
                raise missing(file, "data.template")
            library.chat_template = "".join(Reading().blocks_of(path)).removeprefix("\ufeff")
        self.is_plain = not library.chat_template
        if self.is_plain:
            library.chat_template = "{{ bos_token }}" * bool(self.tokenizer.begin) + _PLAIN
        self.text = self._text_for({})
        self._turns: dict[frozenset[str], Turns] = {}

    def _text_for(self, options: dict[str, Any]) -> str:
        """A tokenizer may have another template for conversations with tools."""
        return str(self._library.get_chat_template(None, options.get("tools")))

    def _apply(self, messages: list[Message], options: dict[str, Any], **settings: Any) -> Any:
        try:
            return self._library.apply_chat_template(
                messages, chat_template=None, **options, **settings
            )
        except Exception as error:  # a template can raise anything
            raise ShoalError(
                f"The chat template fails: {error!s:.200}\n"
                "Mend the conversation, or name another template as data.template."
            ) from error

    def render(
        self,
        messages: list[Message],
        options: dict[str, Any] | None = None,
        to_answer: bool = False,
    ) -> str:
        text = self._apply(messages, options or {}, tokenize=False, add_generation_prompt=to_answer)
        if len(text) > 2 * MAX_CHARACTERS:
            raise ShoalError(f"The chat template makes {len(text):,} characters of it.\nSplit it.")
        return str(text)

    def _turns_under(self, options: dict[str, Any]) -> Turns:
        """A template may need its options, and tools may select another template."""
        if (kind := frozenset(options)) not in self._turns:
            added = self._library.added_tokens_decoder.values()
            stops = set(filter(None, self._library.convert_ids_to_tokens([*self.tokenizer.ends])))
            special = {token.content for token in added if token.special} | stops
            render = partial(self.render, options=options)
            self._turns[kind] = Turns(render, self._text_for(options), special, stops)
        return self._turns[kind]

    def _best(self, messages: list[Message], options: dict[str, Any]) -> Rendered:
        return best_rendering(
            messages, self._text_for(options), partial(self.render, options=options)
        )

    def _lost(self, found: Rendered, options: dict[str, Any], text: str) -> str | None:
        for place, field, *_ in found.lost:
            return f"the {field} of message {place + 1} ({found.messages[place]['role']})"
        for name in {"tools", "documents"} & options.keys():
            without = {key: value for key, value in options.items() if key != name}
            with contextlib.suppress(ShoalError):  # it needs them
                if self.render(found.messages, without) == text:
                    return f"the list of {name}"
        return None

    def encode(self, conversation: Conversation) -> Encoded:
        """The ids are those of `apply_chat_template`, and so are any generation marks."""
        messages, answers, options = conversation
        found, render = self._best(messages, options), partial(self.render, options=options)
        text, has_marks = render(found.messages), _GENERATION_MARK.search(self._text_for(options))
        apply = partial(self._apply, found.messages, options, return_dict=True)
        settings = {"return_offsets_mapping": True, "verbose": False}
        coded = apply(return_assistant_tokens_mask=bool(has_marks), tokenizer_kwargs=settings)
        starts, ends = np.reshape(coded["offset_mapping"], (-1, 2)).T
        owners = np.full(len(starts), -1)  # the message that each token is of
        marked = np.array(coded.get("assistant_masks", ()), bool)
        if marked.any() and len(answers) == sum(m["role"] == "assistant" for m in messages):
            trained = marked
        else:
            for place, start, end in self._turns_under(options).spans(found, text, render):
                owners[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = place
            trained = np.isin(owners, answers)
            if marked.any():  # those stretches of the template's that are of the wanted answers
                marked &= trained | (owners < 0)
                stretches = np.cumsum(np.diff(marked, prepend=False) & marked)
                trained = marked & np.isin(stretches, stretches[marked & trained])
        trained[:1] = False  # nothing predicts it
        last = np.flatnonzero(trained & ~np.append(trained[1:], False))
        lost = self._lost(found, options, text)
        return Encoded(
            np.array(coded["input_ids"]), trained, last.tolist(), lost, bool(found.passed)
        )

    def tokens(
        self, messages: list[Message], options: dict[str, Any]
    ) -> tuple[list[int], str | None]:
        """A whole conversation's tokens, and what of it the template leaves out."""
        found = self._best(messages, options)
        tokens = self._apply(
            found.messages, options, return_dict=False, tokenizer_kwargs={"verbose": False}
        )
        return list(tokens), self._lost(found, options, self.render(found.messages, options))

    def prompt(self, messages: list[Message], options: dict[str, Any]) -> list[int]:
        """The tokens after which the assistant answers."""
        own = self._best(messages, options).messages
        settings = {"add_generation_prompt": True, "tokenizer_kwargs": {"verbose": False}}
        return list(self._apply(own, options, return_dict=False, **settings))

    @cached_property
    def end(self) -> set[int]:
        """The special token that ends an answer, if there is one."""
        token = self._turns_under({}).end_token
        return {self._library.convert_tokens_to_ids(token)} if token else set()

    def ends(self) -> set[int]:
        """The tokens that end generation. A base model's own may not be the template's."""
        return self.tokenizer.ends | self.end

    def files(self) -> dict[str, str | None]:
        """The texts by which transformers renders the same prompts, and stops where Shoal does."""
        has_several = isinstance(self._library.chat_template, dict)
        files = self.tokenizer.files | ({} if has_several else {TEMPLATE_FILE: self.text})
        settings = json.loads(files.get(GENERATION_FILE) or "{}")
        if self.end and not self.end <= set(np.ravel(settings.get("eos_token_id")).tolist()):
            files[GENERATION_FILE] = json.dumps(settings | {"eos_token_id": sorted(self.ends())})
        return files

    def notices(self, trained: NDArray[np.int64]) -> Iterator[str]:
        """`trained` are the last trained tokens of some conversations."""
        if self.is_plain:
            yield "The tokenizer has no chat template, so a plain one is used; see data.template."
        if not np.isin(trained, [*self.ends()]).any():
            yield (
                "No special token of this tokenizer ends the template's answers, so the model does "
                "not learn to stop. In data.template, put {{ eos_token }} after an answer."
            )
