"""The names under which stored runs have the layers of GPT-2 and Llama.

`HFCausalLM` used to be a sequence of `embed`, `block0`, ... and `head`, made of transformers' own
layers. So a stored weight has transformers' shape and layout, and only its name differs.
"""

import re

_LAYERS = {
    "gpt2": {
        r"transformer\.wte": "embed.tokens",
        r"transformer\.wpe": "embed.positions",
        r"transformer\.h\.(\d+)": r"block\1.inner",
        r"transformer\.ln_f": "head.norm",
        r"lm_head": "head.out",
    },
    "llama": {
        r"model\.embed_tokens": "embed.tokens",
        r"model\.layers\.(\d+)": r"block\1.inner",
        r"model\.norm": "head.norm",
        r"lm_head": "head.out",
    },
}


def former_name(model_type: str, name: str) -> str:
    """The former name of one of transformers' weights or layers. Any other name stays as it is."""
    for layer, former in _LAYERS.get(model_type, {}).items():
        if found := re.match(rf"{layer}(?=\.|$)", name):
            return found.expand(former) + name[found.end() :]
    return name
