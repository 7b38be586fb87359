"""What ranks send each other comes back as it was, and can run no code."""

import enum
import json
import math
import os
import re
import shelve
import struct
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import codec_jobs
import numpy as np
import pytest
import torch
from commands import ROOT
from ranks import run_on
from torch.nn.utils.rnn import pack_sequence

from shoal.strategies.errors import ShoalError
from shoal.strategies.messages import codec


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True, slots=True)
class Point:
    x: int


class Watched:
    calls = 0

    def __init__(self):
        Watched.calls += 1
        self.own = [self]

    def __setstate__(self, state):
        Watched.calls += 1


def sent(value):
    return codec.loads(codec.dumps(value))


def forged(node):
    text = json.dumps([node]).encode()
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**80, -math.inf, "é\udc80", b"\0\xff", 1j, ..., slice(1, None), range(3)),
        *([1, (2, [])], {(1, 2): {3}}, frozenset("a"), deque([1]), Counter("aab")),
        *(OrderedDict(b=1, a=2), defaultdict(list, a=[1]), SimpleNamespace(a=1), Point(1)),
        *(Colour.RED, Path("a/b"), datetime(2020, 1, 2, 3), np.float32(1.5), np.str_("a")),
        *(torch.bfloat16, torch.strided, torch.device("cuda", 1), torch.Size([2, 3])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_equal_and_of_its_type(value):
    assert (sent(value), type(sent(value))) == (value, type(value))


@pytest.mark.parametrize(
    "tensor",
    [
        *(torch.tensor(True), torch.empty(0, 3), torch.arange(6).bfloat16()[::2]),
        *(torch.tensor([1 + 2j]).conj(), torch.ones(1).expand(2, 3), torch.eye(3).to_sparse()),
        torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
    ],
)
def test_a_tensor_keeps_its_values_and_type(tensor):
    torch.testing.assert_close(sent(tensor), tensor, rtol=0, atol=0, check_stride=tensor.dim() == 4)


def test_arrays_records_of_tensors_and_errors_come_back():
    array, packed = np.arange(6).reshape(2, 3).T, pack_sequence([torch.ones(2), torch.zeros(1)])
    largest, normal = torch.arange(3).max(0), torch.distributions.Normal(1.0, 2.0)
    got = sent([array, packed, largest, normal, ShoalError("why"), torch.ones(2, device="meta")])
    assert got[0].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (got[1].data.tolist(), got[2].indices, got[3].variance) == ([1, 0, 1], 2, 4)
    assert (type(got[4]), str(got[4]), got[5].is_meta) == (ShoalError, "why", True)


def test_what_is_shared_stays_shared_and_no_method_is_called():
    first, second, watched = sent([own := [torch.tensor(3.0)], own, Watched()])
    assert first is second
    assert (watched.own[0] is watched, Watched.calls) == (True, 1)


@pytest.mark.parametrize(
    "value", [os.system, torch.load, subprocess.Popen, torch.nn.ReLU(), iter([]), shelve.Shelf({})]
)
def test_what_is_more_than_data_is_refused_by_the_sender(value):
    with pytest.raises(codec.Unsendable):
        codec.dumps([value])


@pytest.mark.parametrize(
    "node",
    [
        *(["function", name] for name in ("os.system", "torch.load", "torch.from_file")),
        *(["object", name, [], {}] for name in ("subprocess:Popen", "functools:partial")),
        *(["object", name, [], {}] for name in ("os:system", "os:_Environ", "this:s")),
        *(["type", "<class 'type'>"], ["array", "O", [1], 8], ["reduce"]),
        ["tensor", "torch.uint8", [9], [0], "cpu", 9],
    ],
    ids=str,
)
def test_a_forged_message_is_refused_and_imports_nothing(node):
    with pytest.raises(ShoalError):
        codec.loads(forged(node) + bytes(8))
    assert "this" not in sys.modules


def test_ranks_exchange_objects_and_save_without_unpickling():
    first, second = run_on(2, codec_jobs.exchange, timeout=90)
    for rank in (first, second):
        got = [(each["rank"], each["values"].tolist()) for each in rank["all"]]
        assert got == [(0, []), (1, [0, 1, 2])]
        assert (rank["broadcast"], rank["unpickled"], rank["touched"]) == (range(1), [], False)
        assert rank["saved"] == {"rows": [0, 1, 2, 3, 4], "own0": 0, "own1": 1}
    assert (first["gathered"], second["gathered"]) == (["", "x"], [])
    assert "cannot be read" in first["refusal"]


def test_no_source_file_uses_a_collective_that_unpickles():
    unpickles = re.compile(r"dist\.\w+_object(_list)?\(|pickle\.loads\(|dcp\.(async_)?save\(")
    files = [*ROOT.glob("strategies/**/*.py"), *ROOT.glob("trainer/**/*.py")]
    found = [file.name for file in files if unpickles.search(file.read_text())]
    assert found == ["forked.py"]  # which reads its own child's pipe
