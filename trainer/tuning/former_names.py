"""The names that a model's weights and layers had when a run was stored.

A model, or any module in it, gives them through the optional method `former_name(name)`.
"""

from collections.abc import Callable

from torch import nn

from shoal.trainer.config.components import optional_method


def former_name_in(model: nn.Module) -> Callable[[str], str]:
    """Returns a function from a name in `model` to its former name, which is mostly the same."""
    methods = {
        f"{path}.".lstrip("."): method
        for path, module in model.named_modules(remove_duplicate=False)
        if (method := optional_method(module, "former_name"))
    }

    def former_name(name: str) -> str:
        prefix = next((prefix for prefix in methods if name.startswith(prefix)), None)
        return name if prefix is None else prefix + methods[prefix](name.removeprefix(prefix))

    return former_name


def renamed_keys(model: nn.Module) -> dict[str, str]:
    """A dict from the former keys of the model's state dict to those that have replaced them."""
    former_name, keys = former_name_in(model), model.state_dict()
    return {former: key for key in keys if (former := former_name(key)) not in keys}
