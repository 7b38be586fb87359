"""Usage: shoal generate RUN prompt="Once upon" [key=value ...]

Continues a text with a run's language model, or after data=chat answers it, on one device.

  max_tokens=200    to add at most; it also stops at the model's end token
  temperature=0.8   0 always takes the likeliest token
  top_k=50          draws from only so many of the likeliest; 0 for all
  seed=0
  system=TEXT       a system message, to go before the prompt
  chat=true         uses the chat template; by default if the run did

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import catalog, trust
from shoal.trainer.commands.options import SamplingOptions, parse_options
from shoal.trainer.config.components import locate
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system.terminal import printable

if TYPE_CHECKING:
    from shoal.trainer.data.tokenizer import Prompt


class GenerateOptions(SamplingOptions):
    prompt: str = ""
    system: str | None = None
    chat: bool | None = None


def _was_chat(checkpoint: Checkpoint) -> bool:
    node = checkpoint.metadata.config["data"]
    try:
        trust.check({"data": node}, checkpoint)
        return hasattr(locate(node["_target_"], "data"), "is_chat")
    except ShoalError:  # the data's code is not needed otherwise
        return False


def _prompt(checkpoint: Checkpoint, options: GenerateOptions, name: str) -> "Prompt":
    from shoal.trainer.checkpoints import assets  # these import torch
    from shoal.trainer.data.chat.template import TEMPLATE_FILE, ChatTemplate
    from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Prompt, load_tokenizer

    saved = assets.file_of(checkpoint, TOKENIZER_FILE)
    named = checkpoint.metadata.config["data"].get("tokenizer", "")
    if saved is None and named not in (None, "bytes"):
        raise ShoalError(
            f"{name} was not trained on data=text or data=chat, so it has no tokenizer.\n"
            f"Try shoal eval {name}, or shoal export."
        )
    source = str(saved) if saved and named != "bytes" else "bytes"
    if options.chat:
        file = assets.file_of(checkpoint, TEMPLATE_FILE)
        chat = ChatTemplate(source, str(file) if file else None)
        turns = {"system": options.system, "user": options.prompt}
        messages = [
            {"role": role, "content": text} for role, text in turns.items() if text is not None
        ]
        return Prompt(chat.prompt(messages, {}), chat.tokenizer, chat.ends())
    if options.system is not None:
        raise ShoalError("system= is for a chat template.\nAdd chat=true, or leave it out.")
    tokenizer = load_tokenizer(source)
    given: Any = tokenizer.encode([options.prompt])[0]
    return Prompt(
        [*tokenizer.begin, *map(int, given)] or tokenizer.separator, tokenizer, tokenizer.ends
    )


def main(args: Sequence[str]) -> None:
    options = parse_options(
        GenerateOptions, [arg.encode(errors="replace").decode() for arg in args[1:]]
    )
    checkpoint = catalog.find(args[0])
    from shoal.trainer.commands.sampling import continuation, language_model_in
    from shoal.trainer.commands.saved_model import load_for_inference

    options.chat = _was_chat(checkpoint) if options.chat is None else options.chat
    prompt = _prompt(checkpoint, options, args[0])
    model = language_model_in(load_for_inference(checkpoint, options))
    print("" if options.chat else options.prompt, end="", flush=True)
    show = partial(print, end="", flush=True)
    result = continuation(
        model, prompt, checkpoint, options, options.chat, lambda text: show(printable(text))
    )
    print()
    if result.is_prompt_cut:
        print("Note: The model sees only the end of a prompt of this length.", file=sys.stderr)
    if result.is_cut and options.chat and prompt.ends:
        print(f"Note: The answer is cut off at max_tokens={options.max_tokens}.", file=sys.stderr)
