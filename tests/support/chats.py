"""A tiny chat model with its tokenizer, and conversations for it."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"bos_token_id": None, "eos_token_id": 256, "initializer_range": 0.1}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(
        **SIZES, intermediate_size=48, tie_word_embeddings=True
    ),
    "gpt2": lambda: transformers.GPT2Config(
        **SIZES, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    ),
    "mixtral": lambda: transformers.MixtralConfig(
        **SIZES, intermediate_size=12, num_key_value_heads=4, num_local_experts=4
    ),
    "qwen2": lambda: transformers.Qwen2Config(**SIZES, intermediate_size=12, num_key_value_heads=4),
    "bloom": lambda: transformers.BloomConfig(**SIZES),
}


def make_tokenizer(folder="base", template=CHATML):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    coder = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    coder.decoder = tokenizers.decoders.ByteLevel()
    coder.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    options = {"eos_token": "<|endoftext|>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=coder, **options).save_pretrained(folder)


def make_model(kind="llama", folder="base", template=CHATML, seed=0):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).save_pretrained(folder)
    make_tokenizer(folder, template)


def messages(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def write_chats(path, count=40, seed=0):
    chance = random.Random(seed)
    questions = ["why " * chance.randint(1, 6) + str(number) for number in range(count)]
    chats = [
        messages(question, "yes", *["and?", "no"] * chance.randint(0, 1)) for question in questions
    ]
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return chats
