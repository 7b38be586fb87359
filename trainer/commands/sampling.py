"""Samples a language model's continuation of a prompt."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from shoal.trainer.commands.options import SamplingOptions
from shoal.trainer.data.tokenizer import Prompt
from shoal.trainer.outputs import predictions_in
from shoal.trainer.protocol.checkpoint import Checkpoint

_CACHE_NAMES = ("cache", "past_key_values")  # in transformers' newer and older releases


def _sample(
    model: Any, prompt: list[int], window: int, vocab_size: int, options: SamplingOptions
) -> Iterator[int]:
    """Yields tokens without end, by top-k sampling with a temperature.

    A model that takes a key-value cache gets only each new token, while the text fits its `window`.
    Any other pass is over the last `window` tokens.
    """
    device, tokens, cache = next(model.parameters()).device, list(prompt), None
    takes = inspect.signature(model.forward).parameters
    name = next((name for name in _CACHE_NAMES if name in takes and "use_cache" in takes), None)
    generator = torch.Generator().manual_seed(options.seed)
    temperature, top_k = options.temperature, options.top_k
    while True:
        given, more = tokens[-window:], {}
        if name and len(tokens) <= window:
            given = tokens if cache is None else tokens[-1:]
            more = {name: cache, "use_cache": True}
        with torch.inference_mode():
            output = model(torch.tensor([given], device=device), **more)
        cache = getattr(output, name, None) if name else None
        logits = predictions_in(output)[0, -1, :vocab_size]
        count = min(top_k or len(logits), len(logits)) if temperature else 1
        best = logits.cpu().double().topk(count)
        probabilities = ((best.values - best.values[0]) / (temperature or 1)).softmax(0)
        tokens.append(int(best.indices[torch.multinomial(probabilities, 1, generator=generator)]))
        yield tokens[-1]


def continuation(
    model: Any, prompt: Prompt, checkpoint: Checkpoint, options: SamplingOptions, is_answer: bool
) -> Iterator[str]:
    """Yields the new text in pieces, up to an end token. An answer starts with its first word."""
    window = getattr(model, "max_len", None) or checkpoint.metadata.config["data"].get(
        "seq_len", 128
    )
    tokenizer, tokens = prompt.tokenizer, [] if is_answer else list(prompt.tokens)

    def text() -> str:
        return tokenizer.decode(tokens).lstrip() if is_answer else tokenizer.decode(tokens)

    shown = len(text())
    drawn = _sample(model, prompt.tokens, window, tokenizer.vocab_size, options)
    for token in itertools.islice(drawn, options.max_tokens):
        if token in prompt.ends:
            break
        tokens.append(token)
        whole = text().rstrip("\ufffd")  # the last character may be incomplete
        yield whole[shown:]
        shown = max(shown, len(whole))
    yield text()[shown:]
