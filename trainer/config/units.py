"""Sizes, rates and times, as people write and read them. Imports no torch."""

import os
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from shoal.strategies.errors import ShoalError

_BYTES = TypeAdapter(ByteSize)


def _count(text: str, mistake: str) -> int:
    try:
        count = int(_BYTES.validate_python(text)) if text[-1:].isalpha() or text.isdecimal() else 0
    except ValidationError:
        count = 0
    if count <= 0:
        raise ShoalError(mistake)
    return count


def bytes_in(limit: object) -> int:
    mistake = f"memory_limit={limit} is not a size.\nTry memory_limit=2GiB, or memory_limit=500MB."
    return _count(str(int(limit) if isinstance(limit, float) else limit), mistake)


def bytes_per_s(link: object) -> int:
    """A small b is a bit, as in 10Gbps."""
    text = str(link).removesuffix("/s").removesuffix("ps")
    mistake = f"plan.link={link} is not a rate.\nTry plan.link=10Gbit/s, or plan.link=25GB/s."
    has_unit = text.endswith(("b", "B", "bit"))
    return _count(f"{text}it" if text.endswith("b") else text if has_unit else "", mistake)


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    if count >= 2**20:
        return f"{count / 2**20:,.{0 if count >= 10 * 2**20 else 1}f} MiB"
    return f"{count / 2**10:,.0f} KiB" if count >= 2**10 else f"{count:.0f} B"


def rate(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    return f"{bits / 1e9:,.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:,.0f} Mbit/s"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1 if seconds >= 1e-3 else 2}f} ms"
    if seconds < 120:
        return f"{seconds:.{1 if seconds >= 10 else 2}f} s"
    minutes = round(seconds / 60)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"


def speed(per_s: float) -> str:
    return f"{per_s:,.{0 if per_s >= 100 else 1}f}"


def near(path: Path) -> str:
    """From the working folder, if it is within that."""
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
