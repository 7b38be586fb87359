import os
import shutil
import sys
import zipfile

import pytest
from commands import ROOT, shell, summary_of

pytestmark = pytest.mark.slow


def test_own_module_learns_in_under_40_lines(scratch):
    example = ROOT / "examples/own_module.py"
    assert len(example.read_text().splitlines()) < 40
    outcome = shell(sys.executable, example)
    assert outcome.code == 0, outcome.err
    assert float(outcome.out.rpartition("loss ")[2].split()[0]) < 0.25
    assert len(list(scratch.glob("lightning_logs/*/checkpoints/*.ckpt"))) == 1


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [("gan", "centre is ", [2, -1]), ("contrastive", "matched ", [1])],
)
def test_an_ordinary_script_learns(scratch, name, words, expected):
    outcome = shell(sys.executable, ROOT / f"examples/{name}.py")
    assert outcome.code == 0, outcome.err
    found = outcome.out.rpartition(words)[2].split()[: len(expected)]
    assert list(map(float, found)) == pytest.approx(expected, abs=0.4)


def test_the_wheel_trains_the_regression_example_outside_the_checkout(scratch):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "source", symlinks=True, ignore=ignored)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source"]
    assert shell(*build).code == 0
    [wheel] = scratch.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"shoal"}
        archive.extractall("site")

    folder = shutil.copytree(ROOT / "examples/regression", scratch / "mine")
    main = "import shoal.trainer.cli as cli; print(cli.__file__); cli.main()"
    line = "train model=mlp strategy=pipe chunks=4 run_dir=run"
    environ = os.environ | {"PYTHONPATH": str(scratch / "site")}
    outcome = shell(sys.executable, "-c", main, *line.split(), cwd=folder, env=environ)
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out.startswith(str(scratch / "site"))
    assert summary_of(folder / "run")["val_mae"] < 0.1


def test_the_hugging_face_script_learns_and_has_the_readmes_line(scratch):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    coder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1}, "?"))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=coder).save_pretrained("base")
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=2, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    example, line = ROOT / "examples/hugging_face.py", "strategy=PipelineStrategy(chunks=8)"
    assert all(line in file.read_text() for file in (example, ROOT / "README.md"))
    outcome = shell(sys.executable, example, "base")
    assert outcome.code == 0, outcome.err
    assert float(outcome.out.rpartition("loss ")[2].split()[0]) < 3  # untrained, it is 3.9 or less
