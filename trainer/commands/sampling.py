"""Samples a language model's continuation of a prompt."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.pretrained import transformers_models
from shoal.trainer.commands.options import SamplingOptions
from shoal.trainer.data.tokenizer import Prompt
from shoal.trainer.outputs import predictions_in
from shoal.trainer.protocol.checkpoint import Checkpoint

Take = Callable[[int], None]


class Continuation(NamedTuple):
    text: str
    is_cut: bool  # it had not ended by `max_tokens`
    is_prompt_cut: bool  # the prompt is longer than the model's window


def language_model_in(model: nn.Module) -> nn.Module:
    """The model itself, or if it has no `forward`, the one of transformers' that it trains."""
    if type(model).forward.__module__.partition(".")[0] not in ("torch", "lightning"):
        return model
    if isinstance(model, nn.Sequential):
        return model
    found = [part for part in transformers_models(model).values() if part.can_generate()]
    trained = [part for part in found if any(p.requires_grad for p in part.parameters())]
    if len(trained or found) != 1:
        raise ShoalError(
            f"{type(model).__name__} has no forward method, so Shoal cannot call it.\n"
            "Give it one that takes tokens, and returns their logits."
        )
    return (trained or found)[0]


def _generate(model: Any, prompt: Prompt, count: int, options: SamplingOptions, take: Take) -> None:
    """Has transformers add up to `count` tokens, by the options and not the model's settings."""
    import transformers

    drawn = {"do_sample": True, "temperature": options.temperature, "top_k": options.top_k}
    unknown = range(prompt.tokenizer.vocab_size, model.config.get_text_config().vocab_size)
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=count,
        eos_token_id=sorted(prompt.ends) or None,
        pad_token_id=min(prompt.ends, default=0),
        suppress_tokens=list(unknown) or None,
        **drawn if options.temperature else {},
    )
    # It is given the prompt first, which has two dimensions.
    streamer = SimpleNamespace(put=lambda ids: None if ids.dim() > 1 else take(int(ids)), end=bool)
    tokens = torch.tensor([prompt.tokens], device=model.device)
    model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=streamer)


@torch.inference_mode()
def _draw(model: Any, tokens: list[int], vocab_size: int, options: SamplingOptions) -> int:
    output = model(torch.tensor([tokens], device=next(model.parameters()).device))
    logits = predictions_in(output)[0, -1, :vocab_size].cpu().double()
    best = logits.topk(min(options.top_k or len(logits), len(logits)) if options.temperature else 1)
    probabilities = ((best.values - best.values[0]) / (options.temperature or 1)).softmax(0)
    return int(best.indices[torch.multinomial(probabilities, 1)])


def _window_of(model: Any, checkpoint: Checkpoint) -> int:
    if "" in transformers_models(model):
        return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 62
    return getattr(model, "max_len", None) or checkpoint.metadata.config["data"].get("seq_len", 128)


def continuation(
    model: Any,
    prompt: Prompt,
    checkpoint: Checkpoint,
    options: SamplingOptions,
    is_answer: bool,
    show: Callable[[str], Any] = len,
) -> Continuation:
    """Adds text up to an end token, and `show`s it in pieces. An answer starts with its first word.

    Past the model's window, each token is drawn from a pass over the last tokens that fit.
    """
    tokenizer, tokens, given = prompt.tokenizer, list(prompt.tokens), len(prompt.tokens)

    start = shown = 0 if is_answer else len(tokenizer.decode(tokens))

    def text() -> str:
        own = tokens[given * is_answer : -1 if has_ended() else None]
        return tokenizer.decode(own).lstrip() if is_answer else tokenizer.decode(own)

    def has_ended() -> bool:
        return len(tokens) > given and tokens[-1] in prompt.ends

    def take(token: int) -> None:
        nonlocal shown
        tokens.append(token)
        whole = text().rstrip("\ufffd")  # the last character may be incomplete
        show(whole[shown:])
        shown = max(shown, len(whole))

    window = _window_of(model, checkpoint)
    torch.manual_seed(options.seed)
    if "" in transformers_models(model) and given < window and model.can_generate():
        _generate(model, prompt, min(options.max_tokens, window - given), options, take)
    while not has_ended() and len(tokens) - given < options.max_tokens:
        take(_draw(model, tokens[-window:], tokenizer.vocab_size, options))
    show(text()[shown:])
    return Continuation(text()[start:], not has_ended(), given > window)
