"""Encodes small pieces of state as JSON, so that nothing has to be pickled.

An object with one key stands for what JSON lacks: {"tuple": [...]}, {"dict": [[key, value], ...]},
{"float": "inf"}, {"tensor": [dtype, shape, values]}, and {"stored": key} for a tensor that is in
the checkpoint's tensor files. Any other data, such as an array, a set or a dataclass, is
{"data": text}, with what `strategies/messages/codec.py` makes of it in Base64.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shoal.strategies.messages import codec


class Stored(str):
    """The key of a tensor in the checkpoint's tensor files."""


def pack(value: Any) -> Any:
    """Returns `value` in a form that JSON can hold. Raises TypeError for what is no data."""
    match value:
        case Stored():
            return {"stored": str(value)}
        case np.generic():
            return pack(value.item())
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [pack(item) for item in value]
        case tuple():
            return {"tuple": pack(list(value))}
        case Mapping():
            return {"dict": [pack([key, item]) for key, item in value.items()]}
        case torch.Tensor():
            dtype = str(value.dtype).removeprefix("torch.")
            return {"tensor": pack([dtype, list(value.shape), value.flatten().tolist()])}
    try:
        return {"data": base64.b64encode(codec.dumps(value)).decode()}
    except codec.Unsendable:
        raise TypeError(type(value).__name__) from None


def unpack(value: Any) -> Any:
    match value:
        case list():
            return [unpack(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"stored": key}:
            return Stored(key)
        case {"data": text}:
            return codec.loads(base64.b64decode(text))
        case {"tuple": items}:
            return tuple(unpack(items))
        case {"dict": pairs}:
            return dict(unpack(pairs))
        case {"tensor": [dtype, shape, values]}:
            return torch.tensor(unpack(values), dtype=vars(torch)[dtype]).view(shape)
    return value
