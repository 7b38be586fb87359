"""Hugging Face's image classifiers, made small here."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import shoal, summary_of, train
from PIL import Image
from torch.utils.data import default_collate

from shoal.models import AutoImageClassifier
from shoal.strategies.model.deferred_init import build_deferred, materialize
from shoal.trainer.data.synthetic import synthetic_images

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("scratch")


def make():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
    config = transformers.ViTConfig(
        **sizes, intermediate_size=24, image_size=12, id2label={0: "cat", 1: "dog"}
    )
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained("base")
    Path("base/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 12, "width": 12},'
        ' "image_mean": [0.5, 0.5, 0.5], "image_std": [0.1, 0.2, 0.3]}'
    )
    return model


@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize(
    ("classes", "rows"),
    [
        ((), [0, 1]),
        ((2,), [0, 1]),
        ((2, ["cat", "dog"]), [0, 1]),
        ((2, ["Dog", "cat"]), [1, 0]),
        ((1, ["dog"]), [1]),
        ((2, ["dog", "fox"]), None),
        ((3,), None),
    ],
)
def test_the_head_is_new_unless_it_has_every_class(classes, rows, is_deferred):
    expected, build = make(), partial(AutoImageClassifier, "base", None, True, *classes)
    model = build_deferred(build) if is_deferred else build()
    materialize(model) if is_deferred else None
    head = expected.classifier.weight
    assert torch.equal(model.classifier.weight, head[rows or [0, 1]]) == bool(rows)
    assert bool(model.notices()) != bool(rows)
    torch.testing.assert_close(model.vit.state_dict(), expected.vit.state_dict())


@pytest.mark.slow
def test_a_classifier_without_embeddings_has_transformers_loss():
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1], num_labels=3
    )
    transformers.ResNetForImageClassification(config).save_pretrained("base")
    sizes = {"num_classes": 3, "image_size": 16, "val_samples": 4}
    data = " ".join(f"data.{key}={size}" for key, size in sizes.items())
    outcome = train(
        f"model=hf_image_classifier model.name=base data=synthetic_images {data} "
        "data.batch_size=4 strategy=pipe trainer.max_steps=2 run_dir=run"
    )
    assert (outcome.code, outcome.err) == (0, "")
    assert shoal("export run tuned").code == 0
    model = transformers.AutoModelForImageClassification.from_pretrained("tuned")
    pixels, labels = default_collate(list(synthetic_images(**sizes)[1]))
    loss = model(pixels, labels=labels).loss.item()
    assert summary_of("run")["val_loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_fine_tunes_in_a_pipeline_with_its_own_preprocessing_and_exports():
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    make()
    generator, names = np.random.default_rng(0), ["blue", "green", "red"]
    for split in ("train", "val"):
        for label, name in enumerate(names):
            (folder := Path("photos", split, name)).mkdir(parents=True)
            for i in range(4):
                pixels = generator.integers(0, 100, (20, 30, 3), np.uint8)
                pixels[..., 2 - label] += 150
                Image.fromarray(pixels).save(folder / f"{i}.png")
    line = (
        "model=hf_image_classifier model.name=base data=image_folder data.path=photos run_dir=run"
    )
    outcome = train(
        f"{line} data.batch_size=6 strategy=pipe trainer.max_steps=20 optimizer.lr=0.01"
    )
    assert (outcome.code, outcome.err) == (0, "")
    assert "its head is new" in outcome.out
    assert summary_of("run")["val_accuracy"] == 1
    assert "the processor's own is" not in outcome.out
    other = train(f"{line}2 data.image_size=13 data.batch_size=6")
    assert "data.image_size=13, but the processor's own is 12" in other.out
    shutil.rmtree("base")
    assert shoal("eval run run_dir=scored").code == 0
    assert shoal("export run tuned").code == 0
    model = transformers.AutoModelForImageClassification.from_pretrained("tuned")
    assert list(model.config.id2label.values()) == names
    images = [Image.open(path) for path in sorted(Path("photos/val").glob("*/*"))]
    inputs = AutoImageProcessor.from_pretrained("tuned")(images, return_tensors="pt")
    loss = model(**inputs, labels=torch.arange(12) // 4).loss.item()
    for run in ("run", "scored"):
        assert summary_of(run)["val_loss"] == pytest.approx(loss, abs=1e-5)
