"""The rules of the layout that import-linter, which holds the layers, cannot see."""

import ast
import sys

import pytest
from commands import ROOT, TINY, shell

SOURCES = [
    file for top in ("models", "strategies", "trainer") for file in (ROOT / top).rglob("*.py")
]

IMPORT_ALL = """
import importlib, logging, sys, warnings

def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    real = [each for each in loggers if isinstance(each, logging.Logger)]
    settings = {l.name: (l.level, l.disabled, l.propagate, *l.handlers, *l.filters) for l in real}
    return settings, list(warnings.filters), warnings.showwarning

for name in sys.argv[1].split():
    importlib.import_module(name)
loggers, filters, show = state()
for name in sys.argv[2].split():
    importlib.import_module(name)
after = state()
assert [name for name in loggers if after[0][name] != loggers[name]] == []
assert after[1:] == (filters, show), [each for each in after[1] if each not in filters]
"""


def imports(nodes):
    """Yields each module that the nodes import, and each name that they take from it."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", ["trainer", "strategies"])
def test_a_package_has_at_most_ten_loose_files(folder):
    assert len(list((ROOT / folder).glob("*.py"))) <= 10


def test_private_names_are_imported_only_by_compat():
    """ruff's SLF rule does the same for attributes."""
    found = [
        (file.name, module, name)
        for file in SOURCES
        for module, name in imports(ast.walk(ast.parse(file.read_text())))
        if file.name != "compat.py" and "._" in f"{module}.{name}"
    ]
    assert found == []


def test_only_the_registry_knows_a_strategy_by_name():
    names = {file.stem for file in ROOT.glob("conf/strategy/*.yaml")} - {"auto"}
    knowing = {
        file.name
        for file in SOURCES
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and node.value in names and file.name != "__init__.py"
    }
    assert knowing == {"registry.py"}


@pytest.mark.slow
def test_importing_shoal_changes_no_logger_and_no_warning_filter():
    # The fork server's preload is no library: it sets up the process that imports it.
    files = [file for file in SOURCES if file.stem != "forkserver_preload"]
    ours = [".".join(("shoal", *f.relative_to(ROOT).with_suffix("").parts)) for f in files]
    used = {module for file in files for module, _ in imports(ast.parse(file.read_text()).body)}
    theirs = sorted(name for name in used if not name.startswith("shoal"))
    theirs.append("torch.distributed.pipelining")
    ours = [name.removesuffix(".__init__") for name in ours]
    outcome = shell(sys.executable, "-c", IMPORT_ALL, " ".join(theirs), " ".join(ours))
    assert outcome.code == 0, outcome.err


@pytest.mark.slow
@pytest.mark.usefixtures("scratch")
def test_the_launcher_imports_neither_torch_nor_the_users_code():
    script = "import sys, shoal.trainer.cli as cli; cli.main(); print(sorted(sys.modules))"
    line = f"train {TINY} trainer.max_steps=1 +callbacks.talker._target_=users.Talker"
    path = f"import sys; sys.path.append({str(ROOT / 'tests/support')!r}); "
    outcome = shell(sys.executable, "-c", path + script, *line.split())
    assert (outcome.code, "hello" in outcome.out) == (0, True)
    loaded = ast.literal_eval(outcome.out.splitlines()[-1])
    assert {"hydra", "torch", "lightning", "users"} & set(loaded) == {"hydra"}
