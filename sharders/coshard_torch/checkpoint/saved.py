"""A checkpoint as one model sees it: under that model's names, and without what a load leaves out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from coshard_torch.checkpoint.collisions import map_keys
from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.guessing import dense_state_name, without_wrappers
from coshard_torch.checkpoint.keys import MODEL, OPTIMIZER, state_key
from coshard_torch.checkpoint.manifest import OptimizerRecord
from coshard_torch.checkpoint.model_parts import LiveTable
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.resharding.sharded_tensors import bands_between

T = TypeVar("T")


class Saved(Contents):
    """`optimizers` is empty for a plain folder and for version 1."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.optimizers: dict[str, OptimizerRecord] = self.manifest.optimizers if self.manifest else {}
        # By parameter, and then by name, the checkpoint's own key of each state.
        self._states: dict[str, dict[str, str]] = {}
        for key in [key for key in self.own_key if key.startswith(OPTIMIZER)]:
            parameter, name = _split(key.removeprefix(OPTIMIZER))
            self._states.setdefault(parameter, {})[name] = self.own_key.pop(key)
        self.has_optimizer_state = bool(self._states)

    def take_names(self, model_keys: Collection[str], states: Sequence[ParameterState]) -> None:
        """Another script, or version 1, may have saved the model with its wrappers' words in the keys."""
        self.own_key = renamed(self.own_key, model_keys)
        self.tables = renamed(self.tables, model_keys)
        parameters = {state.name for state in states} | {key.removeprefix(MODEL) for key in model_keys}
        self._states = renamed(self._states, parameters)
        self.optimizers = renamed(self.optimizers, parameters)

    def keep_tables(self, wanted: Mapping[str, LiveTable], model_keys: Collection[str]) -> None:
        """Forgets all but these tables and their maps. One under another path is found by its name."""
        sources = {key: self._source_of(key, table.name) for key, table in wanted.items()}
        own_key = {key: own for key, own in self.own_key.items() if not key.startswith(MODEL)}
        for key, source in sources.items():
            own_key[key] = self.own_key[source]
            saved_map = map_keys(source, self.own_key)
            live_map = map_keys(key, model_keys)
            if saved_map.keys() != live_map.keys():
                raise self.refusal(
                    f"table {wanted[key].name!r} does not have the same managed collision there and here, so "
                    "its ids would read other ids' rows; give it the same module"
                )
            own_key |= {live_map[name]: self.own_key[each] for name, each in saved_map.items()}
        self.own_key = own_key
        self.tables = {key: self.tables[source] for key, source in sources.items() if source in self.tables}
        moved = {key.removeprefix(MODEL): source.removeprefix(MODEL) for key, source in sources.items()}
        self._states = {new: self._states[old] for new, old in moved.items() if old in self._states}
        self.optimizers = {new: self.optimizers[old] for new, old in moved.items() if old in self.optimizers}

    def add_states(self, tables: Mapping[str, LiveTable]) -> None:
        """Gives the optimizers' state its keys, which depend on what the model takes for a table."""
        for parameter, states in self._states.items():
            table = tables.get(MODEL + parameter)
            keys = {
                name: state_key(parameter, table.name, name)
                if table
                else state_key(parameter, None, dense_state_name(parameter, name, states))
                for name in states
            }
            self.own_key |= {keys[name]: own for name, own in states.items()}
            prefix = f"{OPTIMIZER}{parameter}."
            self._states[parameter] = {keys[name].removeprefix(prefix): own for name, own in states.items()}

    def states_of(self, parameter: str) -> list[str]:
        return list(self._states.get(parameter, ()))

    def bands(self, weights: str) -> list[range]:
        described = self.described(weights)
        return bands_between((chunk.offsets[1] for chunk in described.chunks), described.size[1])

    def _source_of(self, key: str, name: str) -> str:
        same = (
            [key]
            if key in self.own_key
            else [each for each, table in self.tables.items() if table.name == name]
        )
        if len(same) != 1:
            raise self.refusal(
                f"it has {'several tables' if same else 'no table'} {name!r} to load into {key}"
            )
        return same[0]


def renamed(saved: Mapping[str, T], live: Iterable[str]) -> dict[str, T]:
    """With each key that the model lacks changed to the model's, if they differ only by wrappers."""
    names = set(live)
    by_bare_name = {without_wrappers(name): name for name in sorted(names - saved.keys())}
    return {
        key if key in names else by_bare_name.pop(without_wrappers(key), key): value
        for key, value in saved.items()
    }


def _split(key: str) -> tuple[str, str]:
    """A parameter, and a state of it. That of a fused optimizer begins with the table's name once more."""
    words = key.split(".")
    is_fused = len(words) >= 4 and words[-3] == "weight" and words[-4] == words[-2]
    return ".".join(words[: -1 - is_fused]), ".".join(words[-1 - is_fused :])
