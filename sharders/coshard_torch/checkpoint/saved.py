"""A checkpoint as one model sees it: under that model's names, and without what a load leaves out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from coshard_torch.checkpoint.contents import Contents
from coshard_torch.checkpoint.guessing import dense_state_name, without_wrappers
from coshard_torch.checkpoint.id_maps import MANAGED_COLLECTION, MCH_PARTS, dynamic_keys, map_keys, map_of_mch
from coshard_torch.checkpoint.keys import MODEL, OPTIMIZER, rank_key, split_state_key, state_key
from coshard_torch.checkpoint.manifest import OptimizerRecord
from coshard_torch.checkpoint.model_parts import LiveTable
from coshard_torch.checkpoint.optimizers import ParameterState
from coshard_torch.state.spread import bands_between

T = TypeVar("T")


class Saved(Contents):
    """`optimizers` is empty for a plain folder and for version 1."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.optimizers: dict[str, OptimizerRecord] = self.manifest.optimizers if self.manifest else {}
        # By parameter, and then by name, the checkpoint's own key of each state.
        self._states: dict[str, dict[str, str]] = {}
        for key in [key for key in self.own_key if key.startswith(OPTIMIZER)]:
            parameter, name = split_state_key(key)
            self._states.setdefault(parameter, {})[name] = self.own_key.pop(key)
        self.left_out: set[str] = set()
        self.from_mch: set[str] = set()
        self.has_optimizer_state = bool(self._states)

    def take_own_buffers(self, rank: int, world_size: int) -> None:
        """On another number of ranks, all get rank 0's."""
        for key in self.own_key:
            self.own_key[key] = self.own_key.get(rank_key(key, rank, world_size), self.own_key[key])

    def leave_out(self, keys: Collection[str]) -> None:
        self.left_out = set(keys)
        self.own_key = {key: own for key, own in self.own_key.items() if key not in keys}
        self.tables = {key: table for key, table in self.tables.items() if key not in keys}

    def skips(self, state: ParameterState) -> bool:
        return MODEL + state.name.partition("#")[0] in self.left_out

    def take_names(self, model_keys: Collection[str], states: Sequence[ParameterState]) -> None:
        """Another script, or version 1, may have saved the model with its wrappers' words in the keys."""
        self.own_key = renamed(self.own_key, model_keys)
        self.tables = renamed(self.tables, model_keys)
        parameters = {state.name for state in states} | {key.removeprefix(MODEL) for key in model_keys}
        self._states = renamed(self._states, parameters)
        self.optimizers = renamed(self.optimizers, parameters)

    def take_mch_tables(self, dynamic: Mapping[str, LiveTable]) -> None:
        """Shows a table under TorchRec's MCH as the model's dynamic one of that name, which it lacks."""
        for key, table in dynamic.items():
            if key in self.own_key or (source := self._mch_table_for(key, table.name)) is None:
                continue
            saved_map = map_keys(source, self.own_key)
            sorted_ids, rows_of_ids = (self.tensor(saved_map[name]) for name in MCH_PARTS)
            parts = map_of_mch(sorted_ids, rows_of_ids, self.tensor(source).shape[0])
            for name, map_key in dynamic_keys(key).items():
                self.add_tensor(map_key, parts[name])
            for map_key in saved_map.values():
                del self.own_key[map_key]
            self.own_key[key] = self.own_key.pop(source)
            self.tables[key] = self.tables.pop(source).model_copy(update={"ids": None})
            moved = {source.removeprefix(MODEL): key.removeprefix(MODEL)}
            self._states = {moved.get(name, name): each for name, each in self._states.items()}
            self.optimizers = {moved.get(name, name): each for name, each in self.optimizers.items()}
            self.from_mch.add(key)

    def keep_tables(self, wanted: Mapping[str, LiveTable], model_keys: Mapping[str, object]) -> None:
        """Forgets all but these tables and their maps. One under another path is found by its name."""
        sources = {key: self._source_of(key, table.name) for key, table in wanted.items()}
        own_key = {key: own for key, own in self.own_key.items() if not key.startswith(MODEL)}
        for key, source in sources.items():
            own_key[key] = self.own_key[source]
            saved_map = map_keys(source, self.own_key)
            live_map = map_keys(key, model_keys)
            if saved_map.keys() != live_map.keys():
                raise self.refusal(
                    f"table {wanted[key].name!r} does not have the same kind of map from ids to rows there "
                    "and here, so its ids would read other ids' rows; give it the same module"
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
        tensor = self.tensor(weights)
        return bands_between((each.box[1].start for each in tensor.chunks if not each.ids), tensor.shape[1])

    def _mch_table_for(self, key: str, name: str) -> str | None:
        named = [each for each, table in self.tables.items() if table.name == name]
        managed = [each for each in named if set(MCH_PARTS) <= map_keys(each, self.own_key).keys()]
        in_place = [each for each in managed if each.replace(f"{MANAGED_COLLECTION}.", "") == key]
        return (in_place or managed)[0] if len(in_place or managed) == 1 else None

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
