"""The manual's commands, links and keys."""

import re
import shlex
import sys

import pytest
import yaml
from commands import ROOT, shell, shoal

from shoal.trainer.config.values import dotted

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^    (?:scripts/run )?(?:python (train)\.py|shoal (\w+))(.*)", re.MULTILINE)
RUN_IN_FULL = ("README.md", "choosing.md")
# Added to a command that is run, so that it takes seconds.
SHORT = "trainer.max_steps=2 trainer.limit_val_batches=1 data.batch_size=16 plan.seconds=0.1"

pytestmark = pytest.mark.usefixtures("scratch")


def commands(page):
    for first, second, rest in COMMAND.findall(page.read_text().replace("\\\n", "")):
        yield [first or second, *shlex.split(rest, comments=True)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere_and_every_training_command_composes(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
    for command, *words in commands(page):
        if command in ("train", "plan") and "-m" not in words:
            outcome = shoal("train", *words, "--cfg", "job")
            assert (outcome.code, outcome.err) == (0, ""), words


@pytest.mark.parametrize("page", [p for p in PAGES if p.name in RUN_IN_FULL], ids=lambda p: p.name)
def test_a_newcomers_commands_run_in_their_order(page, scratch):
    (scratch / "books").mkdir()
    (scratch / "books/one.txt").write_text("All work and no play. " * 2000)
    for command, *words in commands(page):
        outcome = shoal(command, *words, *(SHORT.split() if command in ("train", "plan") else ()))
        assert (outcome.code, outcome.err) == (0, ""), words


def test_the_manuals_own_model_trains(scratch):
    page = ROOT / "docs/extending.md"
    (scratch / "mine.py").write_text(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)[0])
    for words in commands(page):
        outcome = shoal(*words, *SHORT.split())
        assert (outcome.code, outcome.err) == (0, ""), words


def test_every_key_of_the_primary_config_is_in_the_manual():
    config = yaml.safe_load((ROOT / "conf/config.yaml").read_text())
    manual = "".join(page.read_text() for page in PAGES)
    keys = [key for key, _ in dotted(config) if not key.startswith(("hydra", "defaults"))]
    assert [k for k in keys if not re.search(rf"`(\w+\.)?{k.rpartition('.')[2]}[`=]", manual)] == []


def test_the_benchmarks_page_is_rewritten_block_by_block(scratch):
    blocks = "<!-- run {}: {} -->\nold\n<!-- end -->\nprose\n"
    page = scratch / "page.md"
    page.write_text(
        blocks.format("bad", "absent.py") + blocks.format("good", "bench_all.py --list")
    )
    outcome = shell(sys.executable, ROOT / "scripts/bench_all.py", "--page", page)
    assert (outcome.code, outcome.err.endswith("as before: bad.\n")) == (1, True)
    assert [page.read_text().count(word) for word in ("old\n", "prose\n")] == [1, 2]
    scripts = re.findall(r"^[\w-]+: (\S+)", page.read_text(), re.MULTILINE)
    assert len(scripts) > 10
    assert all((ROOT / "scripts" / script).exists() for script in scripts)
