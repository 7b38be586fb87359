import pytest
import torch
from torch import nn

from shoal.models import TransformerLM


def reference_block(attention, feedforward, norm, activation):
    block = nn.TransformerEncoderLayer(
        16, 4, 24, 0.0, activation, batch_first=True, norm_first=norm == "pre"
    ).double()
    parts = {
        "self_attn.in_proj_": attention.qkv,
        "self_attn.out_proj.": attention.out,
        "norm1.": attention.norm,
        "linear1.": feedforward.up,
        "linear2.": feedforward.down,
        "norm2.": feedforward.norm,
    }
    block.load_state_dict(
        {prefix + name: p for prefix, part in parts.items() for name, p in part.named_parameters()}
    )
    return block


@pytest.mark.parametrize(("norm", "activation"), [("pre", "gelu"), ("post", "relu")])
def test_a_block_equals_torchs_encoder_layer_under_a_causal_mask(norm, activation):
    torch.manual_seed(0)
    model = TransformerLM(7, 9, 1, 16, 4, 24, norm=norm, activation=activation).double()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    x = torch.randn(3, 9, 16, dtype=torch.float64)
    mask = nn.Transformer.generate_square_subsequent_mask(9, dtype=torch.float64)
    expected = reference_block(model[1], model[2], norm, activation)(x, mask)
    torch.testing.assert_close(model[1:3](x), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
def test_a_token_changes_only_what_follows_it_in_its_own_sample(positions):
    model = TransformerLM(7, 9, layers=2, dim=16, positions=positions)
    tokens = torch.zeros(2, 9, dtype=torch.long)
    changed = tokens.clone()
    changed[0, 5] = 1
    moved = (model(tokens) - model(changed)).abs().amax(-1) > 1e-6
    assert moved.tolist() == [[False] * 5 + [True] * 4, [False] * 9]


def test_tied_embeddings_are_one_parameter():
    model = TransformerLM(7, 9, tie_embeddings=True)
    assert model.head.out.weight is model.embed.tokens.weight


def test_a_sequence_past_the_learned_positions_is_refused():
    with pytest.raises(ValueError, match=r"Try model\.max_len=10"):
        TransformerLM(7, 9)(torch.zeros(1, 10, dtype=torch.long))
