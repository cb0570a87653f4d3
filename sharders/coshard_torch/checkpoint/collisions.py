"""Tables under TorchRec's managed collision, whose rows mean nothing without the map from ids to them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_MAPS = "_managed_collision_modules"
_MANAGED = re.compile(r"(?P<parent>.*\.)_embedding_module\.embedding(?:_bag)?s\.(?P<name>[^.]+)\.weight")


def is_map(key: str) -> bool:
    return f".{_MAPS}." in key


def map_keys(table_key: str, keys: Iterable[str]) -> dict[str, str]:
    """The keys of the table's map, by their names within it. An ordinary table has none."""
    if (match := _MANAGED.fullmatch(table_key)) is None:
        return {}
    prefix = f"{match['parent']}_managed_collision_collection.{_MAPS}.{match['name']}."
    return {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}
