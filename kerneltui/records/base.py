"""The base of every stored record."""

from typing import dataclass_transform

import msgspec


@dataclass_transform(frozen_default=True)
class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """Immutable and stored as JSON. Defaults are left out of the file, so a released default must never change."""


Ref = str
"""The key of a text in the session file's text table. The empty string is the empty text."""
