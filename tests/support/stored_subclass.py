"""The user's code that `stored_01f22cb_sequential` names. Like that run, it must never change."""

import torch
from torch import nn

from shoal.models import HFCausalLM


class Scaled(HFCausalLM):
    def __init__(self, gain: float = 1.0):
        super().__init__("gpt2", dropout=0.0)
        self.gain = nn.Parameter(torch.full((self.config.vocab_size,), gain))

    def forward(self, tokens):
        return super().forward(tokens) * self.gain
