"""The manual's commands, links, values and defaults."""

import functools
import re
import shlex
import sys
from collections import defaultdict

import pytest
import write_keys
from commands import ROOT, shell, shoal
from configs import checked, composed_keys

from shoal.trainer.config.hydra_defaults import composed_defaults
from shoal.trainer.config.values import as_text

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^    (?:scripts/run )?(?:python (train)\.py|shoal (\w+))(.*)", re.MULTILINE)
SOURCES = ("conf", "models", "scripts", "shoal", "strategies", "tests", "trainer")
DEFAULT = "strategy=single"
WITH_CODE = ("extending.md", "architecture.md")  # whose commands need their listings
RUN_IN_FULL = ("README.md", "choosing.md")
# Added to a command that is run, so that it takes seconds.
SHORT = "trainer.max_steps=2 trainer.limit_val_batches=1 data.batch_size=16 plan.seconds=0.1"

pytestmark = pytest.mark.usefixtures("scratch")


def commands(page):
    for first, second, rest in COMMAND.findall(page.read_text().replace("\\\n", "")):
        yield [first or second, *shlex.split(rest, comments=True)]


def check_values(words):
    """Takes the overrides through the schema and the signatures, a sweep's values in turn."""
    is_sweep, words = (
        "-m" in words,
        [word for word in words if not word.startswith(("-m", "hydra"))],
    )
    choices = {w: w.partition("=")[2].removeprefix("choice(").rstrip(")").split(",") for w in words}
    for turn in range(max(map(len, choices.values()), default=1) if is_sweep else 1):
        picked = (f"{w.partition('=')[0]}={each[turn % len(each)]}" for w, each in choices.items())
        checked(picked if is_sweep else words)


@functools.cache
def options_by_key():
    """For each key, the config options under which it exists, and its default under each."""
    found = defaultdict(dict)
    for file in sorted(ROOT.glob("conf/*/*.yaml")):
        if file.parent.name != "experiment":
            for key, default in composed_keys(option := f"{file.parent.name}={file.stem}").items():
                found[key][option] = default
    return dict(found)


def documented_defaults(page):
    """Yields each key of a table that has a column of defaults, if that default is a literal."""
    for table in re.findall(r"^\|[^\n]*\| default \|.*\n(?:\|.*\n)+", page.read_text(), re.M):
        head, _, *rows = (line[1:].split("|")[:2] for line in table.splitlines())
        prefix = head[0].strip(" `*") if "*" in head[0] else ""
        for names, defaults in rows:
            cells = [cell.strip(" `") for cell in defaults.replace(",000", "000").split(", ")]
            for name, cell in zip(re.findall(r"`(.+?)`", names), cells, strict=False):
                if re.fullmatch(r"[\d.]+", cell) or f"`{cell}`" in defaults:
                    yield prefix + name, cell


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_every_source_file_that_the_architecture_names_exists():
    files = [
        path.as_posix() + "/" * path.is_dir() for top in SOURCES for path in (ROOT / top).rglob("*")
    ]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 50
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in WITH_CODE], ids=lambda p: p.name
)
def test_every_commands_values_are_accepted(page):
    for command, *words in commands(page):
        if command in ("train", "plan", "eval"):
            check_values(words[command == "eval" :])


@pytest.mark.slow
def test_every_override_in_the_text_is_accepted():
    text = "".join(page.read_text() for page in PAGES)
    spans = set(re.findall(r"`((?:[a-z_.]+=[^\s`()]+ ?)+)`", text))
    # Not those with a word for the reader to replace, nor arguments in Python or of other commands.
    spans = {
        span
        for span in spans
        if not re.search(r"=[A-Z.]|^(affine|temperature|top_k|chat|adapter|part|reduction)=", span)
    }
    assert len(spans) > 30
    for span in sorted(spans):
        options = options_by_key().get(span.partition("=")[0], {DEFAULT: None})
        check_values([DEFAULT if DEFAULT in options else next(iter(options)), *span.split()])


def test_every_documented_default_is_the_real_one():
    found = [pair for page in PAGES if page.name != "keys.md" for pair in documented_defaults(page)]
    found = [
        (key, text) for key, text in found if key not in ("data.val_batch_size", "data.cache_dir")
    ]
    assert len(found) > 35
    real = {
        k: {as_text(v).removesuffix(".0") for v in options_by_key()[k].values()} for k, _ in found
    }
    assert [(key, text) for key, text in found if text not in real[key]] == []


def test_the_page_of_keys_is_what_the_schema_gives():
    assert write_keys.PAGE.read_text() == write_keys.page(), "Run scripts/write_keys.py."
    assert [key for key in composed_defaults() if f"| `{key}` |" not in write_keys.page()] == []


def test_the_manual_lists_every_option():
    page = (ROOT / "docs/configuration.md").read_text()
    options = [file for file in ROOT.glob("conf/*/*.yaml") if file.parent.name != "trainer"]
    assert [file.name for file in options if f"`{file.stem}`" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if p.name in RUN_IN_FULL], ids=lambda p: p.name)
def test_a_newcomers_commands_run_in_their_order(page, scratch):
    (scratch / "books").mkdir()
    (scratch / "books/one.txt").write_text("All work and no play. " * 2000)
    for command, *words in commands(page):
        outcome = shoal(command, *words, *(SHORT.split() if command in ("train", "plan") else ()))
        assert (outcome.code, outcome.err) == (0, ""), words


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_CODE)
def test_the_manuals_own_model_and_strategy_train(name, scratch):
    text = (page := ROOT / "docs" / name).read_text()
    (scratch / "mine.py").write_text(re.findall(r"\n```python\n(.*?)```", text, re.S)[0])
    for path, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", text, re.S):
        (scratch / path).parent.mkdir(parents=True)
        (scratch / path).write_text(content)
    outcomes = [shoal(*words, *SHORT.split()) for words in commands(page)]
    assert {(outcome.code, outcome.err) for outcome in outcomes} == {(0, "")}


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
