"""Which rule gives a collection's raw ids their rows, under any sharder or none.

A plan that was made from a profile states the rules. A model without one inherits them from its checkpoint.
"""

from collections.abc import Mapping
from typing import Any

from coshard.workload.log_schema import RowRule

_STATED = "coshard_stated_row_rules"
_INHERITED = "coshard_inherited_row_rules"


def stated_row_rules(collection: Any) -> dict[str, RowRule]:
    entries = getattr(collection, "module_sharding_plan", None) or {}
    planned = {name: rule for name, entry in entries.items() if (rule := getattr(entry, "row_rule", None))}
    return getattr(collection, _STATED, {}) | planned


def row_rules_of(collection: Any) -> dict[str, RowRule]:
    inherited = {name: rule for name, rule in getattr(collection, _INHERITED, {}).items() if rule}
    return inherited | stated_row_rules(collection)


def state_row_rules(collection: Any, rules: Mapping[str, RowRule]) -> None:
    """For rules that the collection's plan does not have."""
    setattr(collection, _STATED, dict(rules))


def inherit_row_rule(collection: Any, table: str, rule: RowRule | None) -> None:
    vars(collection).setdefault(_INHERITED, {})[table] = rule
