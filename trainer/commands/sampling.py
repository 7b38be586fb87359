"""Samples a language model's continuation of a prompt."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from shoal.strategies.errors import ShoalError
from shoal.strategies.model.pretrained import transformers_models
from shoal.trainer.commands import parts
from shoal.trainer.commands.options import SamplingOptions
from shoal.trainer.data.tokenizer import Prompt
from shoal.trainer.outputs import predictions_in
from shoal.trainer.protocol.checkpoint import Checkpoint

Take = Callable[[int], None]

_OF_A_DECODER = ("decoder_start_token_id", "bos_token_id", "forced_bos_token_id")  # how it starts


class Continuation(NamedTuple):
    text: str
    is_cut: bool  # it had not ended by `max_tokens`
    is_prompt_cut: bool  # the prompt is longer than the model's window


def language_model_in(model: Any, name: str) -> nn.Module:
    """The model itself if it maps tokens to logits, or else the one of transformers' in it."""
    inner = transformers_models(model)
    found = [n for n in parts.candidates(model) if model.get_submodule(n).can_generate()]
    if "" in inner and not found:
        raise ShoalError(
            f"{type(model).__name__} writes no text.\nTry shoal predict {name} data.path=FILES."
        )
    if "" in inner or not found:
        return model
    with contextlib.suppress(Exception), torch.inference_mode():
        tokens = torch.zeros(1, 2, dtype=torch.long, device=next(model.parameters()).device)
        if predictions_in(model(tokens)).shape[:-1] == (1, 2):
            return model
    part = model.get_submodule(parts.only_one(model, found))
    return part.get_base_model() if parts.is_peft_model(part) else part


def has_encoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def _generate(model: Any, prompt: Prompt, count: int, options: SamplingOptions, take: Take) -> None:
    """Has transformers add up to `count` tokens, by the options and not the model's settings."""
    import transformers

    drawn = {"do_sample": True, "temperature": options.temperature, "top_k": options.top_k}
    unknown = range(prompt.tokenizer.vocab_size, model.config.get_text_config().vocab_size)
    own = {
        key: getattr(model.generation_config, key, None)
        for key in _OF_A_DECODER
        if has_encoder(model)
    }
    model.generation_config = transformers.GenerationConfig(
        **own,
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
    if has_encoder(model):
        _generate(model, prompt, min(options.max_tokens, window - 1), options, take)
        show(text()[shown:])
        return Continuation(text(), not has_ended(), prompt.is_cut)
    if "" in transformers_models(model) and given < window and model.can_generate():
        _generate(model, prompt, min(options.max_tokens, window - given), options, take)
    while not has_ended() and len(tokens) - given < options.max_tokens:
        take(_draw(model, tokens[-window:], tokenizer.vocab_size, options))
    show(text()[shown:])
    return Continuation(text()[start:], not has_ended(), given > window)
