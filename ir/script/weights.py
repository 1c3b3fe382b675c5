"""Constants that are too large to print. A script refers to each by a digest of its bytes."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np

from tracetune.ir.graph.nodes import Constant
from tracetune.ir.loop.arithmetic import Array

_digests: WeakKeyDictionary[Constant, str] = WeakKeyDictionary()


class Script(str):
    """The text of a program, with the `weights` that it refers to. Editing it gives a plain `str`."""

    weights: Mapping[str, Array]

    def __new__(cls, text: str, weights: Mapping[str, Array] | None = None) -> Script:
        script = super().__new__(cls, text)
        script.weights = weights or {}
        return script


def bytes_of(data: Array) -> Array:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def digest(data: Array) -> str:
    return hashlib.sha256(bytes_of(data).data).hexdigest()[:24]


def digest_of(constant: Constant) -> str:
    if constant not in _digests:
        _digests[constant] = digest(constant.data)
    return _digests[constant]
