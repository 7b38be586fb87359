"""Has Hydra find a config file's `# @package` line however the file was saved."""

import functools
import re
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource

# Hydra reads only up to the first line that is anything else, such as a comment or `---`.
_PACKAGE = re.compile(r"\A(?:[ \t]*(?:[#%].*|---.*)?\n)*?[ \t]*#\s*@package[\s:]+(\S+)")


def install() -> None:
    """An experiment without the line is taken for `_global_` too."""
    sources: Any = Plugins.instance().discover(ConfigSource)
    source = next(each for each in sources if each.scheme() == "file")
    load = getattr(source.load_config, "__wrapped__", source.load_config)

    @functools.wraps(load)
    def load_config(self: Any, config_path: str) -> Any:
        result = load(self, config_path)
        file = Path(self.path, config_path.removesuffix(".yaml") + ".yaml")
        if result.header.get("package") is None:
            found = _PACKAGE.match(file.read_text("utf-8-sig"))
            is_experiment = config_path.startswith("experiment/")
            result.header["package"] = found[1] if found else "_global_" if is_experiment else None
        return result

    source.load_config = load_config
