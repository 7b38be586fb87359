"""Tiny models and records for the jobs after pretraining, and each job's line."""

import json
import random
from pathlib import Path

import chats
import tokenizers
import torch
import transformers

WORDS = ["red", "green", "blue", "sky", "grass", "rose", "deep", "pale"]
ENCODER = {"vocab_size": 260, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
ENCODER |= {
    "intermediate_size": 24,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
ENCODER |= {"initializer_range": 0.3, "pad_token_id": 257, "max_position_embeddings": 128}
LINES = {
    "dpo": "model=hf_causal_lm model.name=base data=preferences data.path=preferences.jsonl",
    "reward": "model=hf_text_classifier model.name=base data=preferences "
    "data.path=preferences.jsonl",
    "classifier": "model=hf_text_classifier model.name=bert data.path=labelled.jsonl",
    "seq2seq": "model=hf_seq2seq model.name=bart data.path=pairs.jsonl",
    "embedding": "model=hf_embedding model.name=bert data.path=pairs.jsonl",
    "distillation": "model=hf_causal_lm model.name=base data=chat data.path=chats.jsonl "
    "task=distillation task.teacher=teacher task.temperature=2 task.label_weight=0.25",
}


def write(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def read(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


def _save(model, folder):
    model.save_pretrained(folder)
    chats.make_tokenizer(folder, None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|im_start|>")
    ending = [("<|endoftext|>", 256)]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", "$A <|endoftext|> $B:1 <|endoftext|>:1", ending
    )
    tokenizer.save_pretrained(folder)


def make_all(count=24):
    """In the working folder. The heads are wide enough to be fused with their losses."""
    chats.make_model()
    chats.make_model("gpt2", "teacher", seed=1)
    chats.write_chats("chats.jsonl", count)
    _save(transformers.BertModel(transformers.BertConfig(**ENCODER)), "bert")
    sizes = {
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads", "ffn_dim")
    }
    tokens = {
        "pad_token_id": 257,
        "eos_token_id": 256,
        "decoder_start_token_id": 256,
        "forced_eos_token_id": None,
    }
    config = transformers.BartConfig(
        vocab_size=260, d_model=16, dropout=0.0, init_std=0.3, **sizes, **tokens
    )
    _save(transformers.BartForConditionalGeneration(config), "bart")
    chance = random.Random(0)

    def texts(most):
        return [
            f"{' '.join(chance.choices(WORDS, k=chance.randint(1, most)))} {i}"
            for i in range(count)
        ]

    rows = zip(texts(8), texts(2), texts(3), strict=True)
    write(
        "preferences.jsonl",
        [{"prompt": a, "chosen": f" {b}", "rejected": f" no {c}"} for a, b, c in rows],
    )
    write(
        "labelled.jsonl", [{"text": text, "label": WORDS[i % 3]} for i, text in enumerate(texts(5))]
    )
    rows = zip(texts(4), texts(2), texts(6), strict=True)
    write("pairs.jsonl", [{"source": a, "target": b, "negative": c} for a, b, c in rows])


def load(kind, folder):
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(folder)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def log_probability(model, tokenizer, prompt, answer):
    """Of the answer and its end token, and their count."""
    tokens = torch.tensor(tokenizer(prompt + answer + tokenizer.eos_token).input_ids)
    each = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
    return (own := each[len(prompt) - 1 :]).sum(), len(own)
