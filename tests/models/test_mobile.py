import efficientnet_pytorch
import pytest
import torch
import transformers
from torch import nn

from shoal.models import EfficientNet, MobileNetV2
from shoal.models.mobile import Block

PUBLISHED = [
    5_288_548,
    7_794_184,
    9_109_994,
    12_233_232,
    19_341_616,
    30_389_784,
    43_040_704,
    66_347_960,
]


def parameters(factory):
    with torch.device("meta"):
        return sum(p.numel() for p in factory().parameters())


@pytest.mark.parametrize(("number", "count"), enumerate(PUBLISHED))
def test_efficientnet_has_the_published_size(number, count):
    assert parameters(lambda: EfficientNet(1000, f"b{number}")) == count


def test_mobilenet_has_the_published_size():
    assert parameters(lambda: MobileNetV2(1000)) == 3_504_872


def assert_same_function(model, other):
    """In training, and then in eval mode on the running statistics that this has left."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    other.load_state_dict(dict(zip(other.state_dict(), model.state_dict().values(), strict=True)))
    x = torch.randn(3, 3, 65, 65, dtype=torch.float64)
    for training in (True, False):
        output, expected = (net.double().train(training)(x) for net in (model, other))
        assert expected.std(0).mean() > 1e-7
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-10)


@torch.no_grad()
def test_b0_equals_an_independent_implementation():
    # It pads as TensorFlow does, which is the same on both sides while the sizes are odd.
    settings = {"image_size": 65, "dropout_rate": 0, "drop_connect_rate": 0, "num_classes": 10}
    norm = {"batch_norm_epsilon": 1e-5, "batch_norm_momentum": 0.9}
    other = efficientnet_pytorch.EfficientNet.from_name("efficientnet-b0", **settings, **norm)
    assert_same_function(EfficientNet(10, dropout=0, drop_path=0), other)


@torch.no_grad()
def test_mobilenet_equals_that_of_transformers():
    settings = {"tf_padding": False, "layer_norm_eps": 1e-5, "classifier_dropout_prob": 0.0}
    config = transformers.MobileNetV2Config(num_labels=10, **settings)
    other = transformers.MobileNetV2ForImageClassification(config)
    other.register_forward_hook(lambda module, args, output: output.logits)
    for norm in (module for module in other.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.momentum = 0.1  # torch's default
    assert_same_function(MobileNetV2(10, dropout=0), other)


def test_activations_are_channels_last():
    x = torch.randn(2, 3, 64, 64)
    for layer in EfficientNet(10)[:-1]:
        x = layer(x)
        assert x.is_contiguous(memory_format=torch.channels_last)


def test_stochastic_depth_drops_whole_samples_and_keeps_the_mean():
    torch.manual_seed(0)
    block, x = Block(8, 8, 6, 3, 1, nn.SiLU, True, 0.25), torch.randn(400, 8, 2, 2)
    branch = block(x) - x
    block.drop_path = 0
    kept = branch.flatten(1).any(1)
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.07)
    torch.testing.assert_close(branch[kept], (block(x) - x)[kept] / 0.75)
