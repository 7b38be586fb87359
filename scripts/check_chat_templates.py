"""Checks Shoal's tokens against transformers' under every chat template that trl ships.

    python scripts/check_chat_templates.py [NAME ...]

It downloads trl's wheel into a temporary folder, and only reads its templates. Each gets a
tokenizer of bytes, with the template's own tags as special tokens. For every conversation that
transformers renders, these must hold:

- the ids are those of `apply_chat_template`;
- each text of the assistant's that the template writes is trained, and no other text is;
- an answer's tokens begin no earlier than the prompt for it ends, and end with a special token;
- under a template with generation marks, the trained tokens are transformers'. The checks above
  are then made with those marks removed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from bench.runs import print_table

from shoal.strategies.errors import ShoalError
from shoal.trainer.data.chat.formats import Conversation
from shoal.trainer.data.chat.template import ChatTemplate

MARKS = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
TAGS = re.compile(
    r"<[|\uff5c][^<>\s'\"{}+~]+>|<[a-z_]+\|>|<[a-z]+_of_[a-z]+>|\[/?[A-Z_]{4,}\]|</?s>"
)
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "D1"}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "D2", "parameters": PARAMETERS}}
]


def say(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def call(*towns: str) -> dict[str, Any]:
    functions = [{"name": "sky", "arguments": {"town": town}} for town in towns]
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": f} for n, f in enumerate(functions)
    ]
    return say("assistant", "", tool_calls=calls)


def result(content: str, number: int = 0) -> dict[str, Any]:
    return say("tool", content, tool_call_id=f"call0000{number}", name="sky")


# A word with Own in it is the assistant's, and one with Other is not.
ASK, MORE, DONE = say("user", "Other1 \u00e9?"), say("user", "Other4"), say("assistant", "Own2")
EARLY, LATE = ({"reasoning_content": word, "thinking": word} for word in ("Own7", "Own8"))
TAGGED = [say("assistant", " Own1 <b>\n"), say("user", "<i>Other2</i> ")]
RESULTS = [result("Other2"), result("Other3", 1)]
WITH_TOOLS, THINKS = {"tools": TOOLS}, {"enable_thinking": True}
CONVERSATIONS: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "plain": ([ASK, DONE], {}),
    "system": ([say("system", "Other0"), ASK, *TAGGED, DONE], {}),
    "tools": ([ASK, call("Own1"), result('{"Other2": 1}\n'), DONE], WITH_TOOLS),
    "two calls": ([ASK, call("Own1", "Own3"), *RESULTS, DONE, MORE, call("Own4")], WITH_TOOLS),
    "reasoning": ([ASK, say("assistant", "Own1", **EARLY), MORE, DONE | LATE], THINKS),
    "inline reasoning": ([ASK, say("assistant", "<think>\nOwn7\n</think>\n\nOwn1")], {}),
    "no thinking": ([say("system", "Other0 /no_think"), ASK, DONE], {"enable_thinking": False}),
    "reasoning and tools": ([ASK, call("Own1") | LATE, result("Other2"), DONE], WITH_TOOLS),
}


def shipped_templates(folder: str) -> dict[str, str]:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "--dest", folder, "trl"], check=True, stderr=subprocess.DEVNULL)
    wheel = next(Path(folder).glob("trl*.whl"))
    print(f"trl {wheel.name.split('-')[1]}.")
    with zipfile.ZipFile(wheel) as files:
        names = (name for name in files.namelist() if name.endswith(".jinja"))
        return {Path(name).stem: files.read(name).decode() for name in sorted(names)}


def with_template(template: str, folder: str) -> tuple[Any, ChatTemplate]:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    coder = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    coder.decoder = tokenizers.decoders.ByteLevel()
    wrap = transformers.PreTrainedTokenizerFast
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    tokenizer, texts = wrap(tokenizer_object=coder, **options), [template]
    for messages, settings in CONVERSATIONS.values():  # some templates put their tags together
        texts += [rendered(tokenizer, messages, settings, tokenize=False) or ""]
    tokenizer.add_tokens(sorted(set(TAGS.findall(" ".join(texts)))), special_tokens=True)
    tokenizer.save_pretrained(own := tempfile.mkdtemp(dir=folder))
    return transformers.AutoTokenizer.from_pretrained(own), ChatTemplate(own, None)


def rendered(tokenizer: Any, messages: Any, settings: Any, **more: Any) -> Any:
    try:
        return tokenizer.apply_chat_template(messages, **settings, **more)
    except Exception:
        return None


def faults(tokenizer: Any, encoded: Any, messages: Any, settings: Any) -> Iterator[str]:
    tokens, trained = encoded.tokens, encoded.trained
    own, other = tokenizer.decode(tokens[trained]), tokenizer.decode(tokens[~trained])
    if "Other" in own or "D2" in own or "Own" in other:
        yield f"the wrong text is trained: {own!r}"
    first = next(i for i, message in enumerate(messages) if message["role"] == "assistant")
    prompt = rendered(tokenizer, messages[:first], settings, add_generation_prompt=True).input_ids
    begins = not encoded.lost and tokens[: len(prompt)].tolist() == prompt
    if begins and trained.argmax() != len(prompt):
        yield f"the answer does not begin after its prompt: {own!r}"
    special = set(tokenizer.added_tokens_decoder)
    for end in encoded.ends:
        if tokens[end] not in special and special & set(tokens[end:][:3].tolist()):
            yield f"an answer stops before its end token: {own!r}"


def judge(tokenizer: Any, chat: Any, unmarked: Any, messages: Any, settings: Any) -> str:
    if (expected := rendered(tokenizer, messages, settings)) is None:
        return "transformers cannot render it"
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        encoded = chat.encode(conversation := Conversation(messages, answers, settings))
        found = (unmarked or chat).encode(conversation)
    except ShoalError as error:
        return f"WRONG: {error}"
    for fault in faults(tokenizer, found, messages, settings):
        return f"WRONG: {fault}"
    if encoded.tokens.tolist() != expected.input_ids:
        theirs, ours = (
            set(re.findall(r"(?:Own|Other)\d", tokenizer.decode(ids)))
            for ids in (expected.input_ids, encoded.tokens)
        )
        return "respelt, since transformers drops text" if theirs < ours else "WRONG: other ids"
    if unmarked:
        marks = rendered(tokenizer, messages, settings, return_assistant_tokens_mask=True)
        if encoded.trained[1:].tolist() != marks.assistant_masks[1:]:
            return "WRONG: the trained tokens are not those of its generation marks"
    return "right, but refused by default: the template drops text" if encoded.lost else "right"


def check(template: str, folder: str) -> Iterator[tuple[str, str]]:
    tokenizer, chat = with_template(template, folder)
    plain = MARKS.sub(r"{%\1 set _ = 0 \2%}", template)
    unmarked = with_template(plain, folder)[1] if plain != template else None
    for name, conversation in CONVERSATIONS.items():
        yield name, judge(tokenizer, chat, unmarked, *conversation)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="of the templates to check; by default all")
    names, counts = parser.parse_args().names, Counter[str]()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        templates = {k: v for k, v in shipped_templates(folder).items() if k in names or not names}
        for name, template in templates.items():
            for conversation, outcome in check(template, folder):
                counts["WRONG" if outcome.startswith("WRONG") else outcome] += 1
                if outcome.startswith("WRONG") or names:
                    print(f"{name}: {conversation}: {outcome}")
    print(f"\n{len(templates)} templates, with transformers {transformers.__version__}.\n")
    print_table(["outcome", "conversations"], [(k, f"{n:,}") for k, n in counts.most_common()])
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
