"""Finds the assistant's turns in a conversation's text, under a template that does not mark them.

A turn begins where the prompt for it would end, and ends with its end token. The markers tell
between which two texts to look for each, so the time is linear in the number of turns.
"""

import bisect
import contextlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.markers import find_markers, with_markers
from shoal.trainer.data.chat.messages import Message
from shoal.trainer.data.chat.spellings import Rendered, best_rendering

Render = Callable[..., str]  # takes messages, and `to_answer`
Span = tuple[int, int, int]  # a message's place, and the start and the end of its text

_USER: Message = {"role": "user", "content": "a"}
_ID = "a" * 9  # as Mistral's templates demand
_CALL = {"id": _ID, "type": "function", "function": {"name": "a", "arguments": {"a": "a"}}}
_PROBES: list[list[Message]] = [
    [_USER, {"role": "assistant", "content": "a"}, _USER],
    [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "a", "tool_call_id": _ID, "name": "a"},
    ],
]
_CONTEXT = 16  # characters before a turn, by which it is found again


def _whole_tags(text: str) -> str:
    """Drops the beginning of a tag, at which two texts that begin alike have parted."""
    return re.sub(r"(<[^<>\s]*|\[[A-Z/_]*)\Z", "", text)


def _common(first: Any, second: Any) -> Any:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (of any sequences)


def _tail(marked: str) -> str:
    text, places = find_markers(marked)
    return text[max(places.values(), default=0) :]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _end_of_prompt(prompt: str, gap: str) -> int:
    """Where in the gap the longest beginning of the prompt ends."""
    size = bisect.bisect(range(len(prompt)), False, key=lambda n: prompt[: n + 1] not in gap)
    found = prompt if size == len(prompt) else _whole_tags(prompt[:size])
    return gap.find(found) + len(found) if found.strip() or found == prompt != "" else -1


def _cannot_tell() -> ShoalError:
    return ShoalError(
        "Shoal cannot tell which text of this chat template is the assistant's.\nName a copy as "
        "data.template, with {% generation %} and {% endgeneration %} round that text."
    )


class Turns:
    """Learns from two short conversations how a template ends a turn.

    `special` are the tokenizer's special tokens, and `stops` those of them that end generation.
    """

    def __init__(
        self, render: Render, template: str, special: Collection[str], stops: Collection[str]
    ) -> None:
        self._special, self._ends = _any_of(special), set(stops)
        self._closers: list[str] = []  # what follows an answer's text
        self._headers: list[str] = []  # what then comes before the next message's text
        self.end_token: str | None = None  # of a plain answer, when it is the last message
        for probe in _PROBES:
            with contextlib.suppress(ShoalError):  # it takes no tool calls
                self._learn(best_rendering(probe, template, render), render)
        self._end = _any_of(self._ends)

    def _learn(self, found: Rendered, render: Render) -> None:
        by_message: list[list[int]] = [[], [], []]
        for number, at in found.places.items():
            by_message[found.markers[number].message].append(at)
        if not all(by_message):
            return
        question, answer, following = by_message
        gap, last = found.text[answer[-1] : following[0]], _tail(render(found.marked[:2]))
        closer = _whole_tags(_common(gap, last))
        is_plain = not self._closers
        self._closers.append(closer.rstrip())
        self._headers += filter(None, [gap[len(closer) :].strip()])
        between, at_last = self._special.findall(gap), self._special.findall(last)
        shared = _common(between, at_last)
        # The first closes the question, and the others open a turn.
        opening = self._special.findall(found.text[question[-1] : answer[0]])[1:]
        closing = [token for token in shared if token not in opening][-1:]
        ends = (
            [t for t in between if t in self._ends][:1] or closing or [*at_last[:1], *between[:1]]
        )
        self._ends.update(ends)
        self.end_token = next(iter(ends), None) if is_plain else self.end_token

    def _length_of_ending(self, gap: str, own: str, is_last: bool) -> int:
        """How much of the gap after a turn's last marker is the turn's. It may begin with `own`."""
        done = len(own if gap.startswith(own) else _common(gap, own.rstrip()))
        if found := self._end.search(gap, done):
            return found.end()
        if is_last:
            return len(gap.rstrip())
        if self._closers and self._closers[0] and gap.startswith(self._closers[0], done):
            return done + len(self._closers[0])
        for at in (gap.rfind(header) for header in self._headers if header in gap):
            return len(gap[:at].rstrip())
        if self._closers == [""] or not gap.strip():  # nothing follows an answer, and no call
            return done
        raise _cannot_tell()

    def _marked_spans(self, found: Rendered, render: Render) -> Iterator[Span]:
        text, markers, prompts = found.text, found.markers, dict[str, list[str]]()
        groups = itertools.groupby(found.places.items(), lambda item: markers[item[0]].message)
        runs = [(place, list(run)) for place, run in groups]
        done = 0
        for index, (place, run) in enumerate(runs):
            (first, start), (last, end) = run[0], run[-1]
            if found.messages[place]["role"] == "assistant":
                before = found.messages[: runs[index - 1][0] + 1] if index else [_USER]
                if (role := before[-1]["role"]) not in prompts:
                    prompts[role] = _prompts_after(before, render)
                gap = text[done:start]
                if (at := max((_end_of_prompt(p, gap) for p in prompts[role]), default=-1)) < 0:
                    own = markers[first].before
                    at = len(gap) - len(_common(gap[::-1], own[::-1]))
                is_last = index + 1 == len(runs)
                rest = text[end : None if is_last else runs[index + 1][1][0][1]]
                end += self._length_of_ending(rest, markers[last].after, is_last)
                yield place, done + at, end
            done = end

    def spans(self, found: Rendered, text: str, render: Render) -> Iterator[Span]:
        """Yields the turns in `text`, which was rendered without markers."""
        spans, at = self._marked_spans(found, render), 0
        if text == found.text:
            yield from spans
        for place, start, end in spans:  # the markers have changed some other text
            lead = min(start, _CONTEXT)
            if (at := text.find(found.text[start - lead : end], at)) < 0:
                raise _cannot_tell()
            yield place, at + lead, at + lead + end - start
            at += end - start


def _prompts_after(messages: list[Message], render: Render) -> list[str]:
    """What a prompt has after the last message's text, and the part that asks for an answer."""
    last = {k: v for k, v in messages[-1].items() if k != "tool_calls"}
    content = "a" if isinstance(last["content"], str) else [{"type": "text", "text": "a"}]
    marked = with_markers([*messages[:-1], last | {"content": content}])[0]
    try:
        prompt, plain = (_tail(render(marked, to_answer=asks)) for asks in (True, False))
    except ShoalError:
        return []
    return [prompt, prompt[len(_whole_tags(_common(prompt, plain))) :]]
