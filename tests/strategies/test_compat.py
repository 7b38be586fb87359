"""A private name that a library has dropped is reported, and never silently passed over."""

import runpy

import pytest
import torch
from cases import Case, Module, loaders, make_trainer

from shoal.strategies import ShoalError, compat
from shoal.trainer import compat as trainer_compat


@pytest.mark.parametrize("path", ["torch._C:_no_such_thing", "torch._no_such_module:name"])
def test_a_missing_import_names_itself_and_the_versions(path):
    with pytest.raises(ShoalError) as caught:
        compat.import_private(path)
    assert f"Shoal needs {path.replace(':', '.')}" in str(caught.value)
    assert f"torch {torch.__version__.split('+')[0]}" in str(caught.value)


def test_a_missing_attribute_is_not_silently_created(monkeypatch):
    trainer = make_trainer()
    monkeypatch.delattr(type(trainer.fit_loop.epoch_loop), "_broadcast_sigterm_tensor")
    with pytest.raises(ShoalError, match=r"Shoal needs \w+\._broadcast_sigterm_tensor"):
        trainer_compat.disable_signal_handlers(trainer)


def test_the_progress_that_is_set_is_what_lightning_counts_on_from():
    trainer = make_trainer(max_epochs=3)
    module = Module(Case())
    module.on_fit_start = lambda: trainer_compat.set_progress(trainer, step=6, epoch=2, batches=6)
    trainer.fit(module, loaders(Case())[0])
    assert (trainer.global_step, trainer.current_epoch) == (9, 3)


@pytest.mark.parametrize("version", ["2.8.0", "2.10.0+cu128"])
def test_an_older_torch_is_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ShoalError, match=r"needs torch 2\.11 or newer"):
        runpy.run_path(compat.__file__)
