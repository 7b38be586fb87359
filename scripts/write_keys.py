"""Writes docs/keys.md from the schema. Run it after changing trainer/config/schema.py."""

from pathlib import Path

from shoal.trainer.config.schema import KEYS
from shoal.trainer.config.values import as_text

PAGE = Path(__file__).resolve().parents[1] / "docs/keys.md"
_HEAD = """\
# Keys

These are the keys that Shoal itself reads. `scripts/write_keys.py` writes them from the schema.
The arguments of each model and data source are in [Models](models.md) and [Data](data.md), and
[Resuming](checkpoints.md#resuming) explains the last column.
"""
_SECTIONS = {
    "": "General",
    "strategy": "Strategy",
    "data": "Data",
    "trainer": "Trainer",
    "lora": "LoRA",
    "plan": "Planner",
    "verify": "Verification",
}


def page() -> str:
    lines = [_HEAD]
    for group, title in _SECTIONS.items():
        lines += [f"## {title}\n", "| key | default | meaning | on resuming |", "| --- " * 4 + "|"]
        for name, key in KEYS.items():
            if name.rpartition(".")[0] == group and key.default not in (..., {}):
                default = "`runs/DATE_TIME`" if name == "run_dir" else f"`{as_text(key.default)}`"
                lines.append(
                    f"| `{name}` | {default} | {key.description} | {key.on_resume.value} |"
                )
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
