"""Usage: shoal generate RUN prompt="Once upon" [key=value ...]

Continues a text with a run's language model, on one device. After conversations or pairs of texts,
it answers it.

  max_tokens=200    to add at most; it also stops at the model's end token
  temperature=0.8   0 always takes the likeliest token
  top_k=50          draws from only so many of the likeliest; 0 for all
  seed=0
  system=TEXT       a system message, to go before the prompt
  chat=true         uses the chat template; by default if the run did
  part=NAME         the submodule of your own module that is the language model

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
"""

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import catalog
from shoal.trainer.commands.options import SamplingOptions, parse_options
from shoal.trainer.protocol.checkpoint import Checkpoint
from shoal.trainer.system import hub
from shoal.trainer.system.terminal import printable

if TYPE_CHECKING:
    from shoal.trainer.data.tokenizer import Prompt


class GenerateOptions(SamplingOptions):
    prompt: str = ""
    system: str | None = None
    chat: bool | None = None


def _prompt(checkpoint: Checkpoint, options: GenerateOptions, name: str, model: Any) -> "Prompt":
    from shoal.trainer.checkpoints import assets  # these import torch
    from shoal.trainer.commands import run_data
    from shoal.trainer.data.chat.template import TEMPLATE_FILE, ChatTemplate
    from shoal.trainer.data.tokenizer import TOKENIZER_FILE, Prompt, load_tokenizer

    saved = assets.file_of(checkpoint, TOKENIZER_FILE)
    named = checkpoint.metadata.config["data"].get("tokenizer", "")
    if saved is None and named not in (None, "bytes") and not getattr(model, "name_or_path", ""):
        raise ShoalError(
            f"{name} was not trained on data=text or data=chat, so it has no tokenizer.\n"
            f"Try shoal eval {name}, or shoal export."
        )
    source = "bytes" if named in (None, "bytes") else str(saved or model.name_or_path)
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
    if own := run_data.attribute_if_there(checkpoint, "for_generating"):
        return run_data.with_arguments(own, checkpoint)(options.prompt)
    tokenizer = load_tokenizer(source)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return Prompt(tokenizer.library(options.prompt).input_ids, tokenizer, tokenizer.ends)
    given: Any = tokenizer.encode([options.prompt])[0]
    return Prompt(
        [*tokenizer.begin, *map(int, given)] or tokenizer.separator, tokenizer, tokenizer.ends
    )


def main(args: Sequence[str]) -> None:
    options = parse_options(
        GenerateOptions, [arg.encode(errors="replace").decode() for arg in args[1:]]
    )
    checkpoint = catalog.find(args[0])
    from shoal.trainer.commands import parts, run_data
    from shoal.trainer.commands.sampling import continuation, has_encoder, language_model_in

    options.chat = run_data.was_chat(checkpoint) if options.chat is None else options.chat
    model = language_model_in(parts.load_for_inference(checkpoint, options), args[0])
    with hub.pinned([*checkpoint.metadata.config.get("revisions", ())]):
        prompt = _prompt(checkpoint, options, args[0], model)
    if has_encoder(model) and "temperature" not in options.model_fields_set:
        options.temperature = 0
    is_answer = options.chat or has_encoder(model)
    print("" if is_answer else options.prompt, end="", flush=True)
    show = partial(print, end="", flush=True)
    result = continuation(
        model, prompt, checkpoint, options, is_answer, lambda text: show(printable(text))
    )
    print()
    if result.is_prompt_cut:
        end = "start" if has_encoder(model) else "end"
        print(f"Note: The model sees only the {end} of a prompt of this length.", file=sys.stderr)
    if result.is_cut and is_answer and prompt.ends:
        print(f"Note: The answer is cut off at max_tokens={options.max_tokens}.", file=sys.stderr)
