"""Usage: shoal generate RUN prompt="Once upon" [key=value ...]

Continues a text with a run's language model, on one device.

  max_tokens=200    to add at most; it also stops at the tokenizer's end of text
  temperature=0.8   0 always takes the likeliest token
  top_k=50          draws from only so many of the likeliest; 0 for all
  seed=0

RUN is a run's folder, for its newest checkpoint; or RUN/checkpoints/best; or any one checkpoint.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from shoal.strategies.errors import ShoalError
from shoal.trainer.checkpoints import catalog
from shoal.trainer.commands.options import Options, parse_options


class GenerateOptions(Options):
    prompt: str = ""
    max_tokens: Annotated[int, Field(ge=1)] = 200
    temperature: Annotated[float, Field(ge=0)] = 0.8
    top_k: Annotated[int, Field(ge=0)] = 50
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


def sample(
    model: Any, tokens: list[int], window: int, vocab_size: int, options: GenerateOptions
) -> Iterator[int]:
    """Yields up to `max_tokens` tokens, by top-k sampling with a temperature.

    Each takes a forward pass over the last `window` tokens, with no KV cache.
    """
    import torch

    from shoal.trainer.outputs import predictions_in

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokens = model.to(device).eval(), list(tokens)
    generator = torch.Generator().manual_seed(options.seed)
    for _ in range(options.max_tokens):
        with torch.inference_mode():
            output = model(torch.tensor([tokens[-window:]], device=device))
        logits = predictions_in(output)[0, -1, :vocab_size]
        count = min(options.top_k or len(logits), len(logits)) if options.temperature else 1
        best = logits.cpu().double().topk(count)
        probabilities = ((best.values - best.values[0]) / (options.temperature or 1)).softmax(0)
        tokens.append(int(best.indices[torch.multinomial(probabilities, 1, generator=generator)]))
        yield tokens[-1]


def main(args: Sequence[str]) -> None:
    options = parse_options(GenerateOptions, args[1:])
    checkpoint = catalog.find(args[0])
    from shoal.strategies.model.deferred_init import materialize  # these import torch
    from shoal.trainer.checkpoints import assets
    from shoal.trainer.commands.saved_model import build_saved_model
    from shoal.trainer.data.tokenizer import TOKENIZER_FILE, load_tokenizer

    data, saved = checkpoint.metadata.config["data"], assets.file_of(checkpoint, TOKENIZER_FILE)
    named = data.get("tokenizer", "")
    if saved is None and named not in (None, "bytes"):
        raise ShoalError(
            f"{args[0]} was not trained on data=text, so it has no tokenizer.\n"
            f"Try shoal eval {args[0]}, or shoal export."
        )
    tokenizer = load_tokenizer(str(saved) if saved and named != "bytes" else "bytes")
    model = materialize(build_saved_model(checkpoint, options.trust_checkpoint))
    prompt = options.prompt.encode(errors="replace").decode()
    given: Any = tokenizer.encode([prompt])[0]
    tokens = [*tokenizer.begin, *map(int, given)]
    window = getattr(model, "max_len", None) or data.get("seq_len", 128)
    getattr(sys.stdout, "reconfigure", lambda errors: None)(errors="replace")
    print(prompt, end="", flush=True)
    shown = len(tokenizer.decode(tokens))
    for token in sample(
        model, tokens or tokenizer.separator, window, tokenizer.vocab_size, options
    ):
        if token in tokenizer.ends:
            break
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # the last character may be incomplete
        print(_printable(text[shown:]), end="", flush=True)
        shown = max(shown, len(text))
    print(_printable(tokenizer.decode(tokens)[shown:]))


def _printable(text: str) -> str:
    """Replaces control characters, so that a model's output cannot drive the terminal."""
    return "".join(
        "\ufffd" if (c < " " or "\x7f" <= c < "\xa0") and c not in "\n\t" else c for c in text
    )
