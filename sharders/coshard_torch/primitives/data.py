"""What the primitives take and give. All back ends use these same forms, so they can be mixed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from coshard.arrays import Ints
from coshard.schedule.records import RecordArray, words_of
from coshard.schedule.stores import StoreShape
from coshard.schedule.vector_layout import Assembly

T = TypeVar("T")
_LEAST_FOR_HUGE_PAGES = 4 * 2**20
_LINE_BYTES = 64


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, because a copy from any other makes the host wait for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    is_real = device.type not in ("cpu", "meta")
    return (tensor.pin_memory() if is_real else tensor).to(device, non_blocking=True)


def tensor_of(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    vars(tensor)["as_array"] = array
    return tensor


def array_of(tensor: Tensor) -> NDArray[Any]:
    """It is kept on the tensor, since a small step would spend a twentieth of its time converting."""
    known = vars(tensor)
    if "as_array" not in known:
        known["as_array"] = tensor.numpy()
    array: NDArray[Any] = known["as_array"]
    return array


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A large CPU buffer comes from NumPy, which asks Linux for huge pages.

    They make scattered rows cheaper.
    """
    size = count * dtype.itemsize
    if device.type != "cpu" or size < _LEAST_FOR_HUGE_PAGES:
        return torch.empty(count, dtype=dtype, device=device)
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    first = -memory.ctypes.data % _LINE_BYTES
    return torch.from_numpy(memory[first : first + size]).view(dtype)


class Records:
    """A table of records, on the host and, from its first use there, on the device."""

    def __init__(self, host: RecordArray, device: torch.device) -> None:
        self.host = host
        self.device = device
        self._derived: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.host)

    @cached_property
    def tensor(self) -> Tensor:
        """`[record, field]`."""
        return upload(
            self.host.view(np.int64).reshape(len(self.host), words_of(self.host.dtype)), self.device
        )

    def column(self, field: str) -> Tensor:
        return self.tensor[:, (self.host.dtype.names or ()).index(field)]

    def derived(self, name: object, make: Callable[[], T]) -> T:
        """What a back end works out from these records alone, kept for as long as they are."""
        if name not in self._derived:
            self._derived[name] = make()
        return self._derived[name]


class Batch(NamedTuple):
    """One rank's input. `lengths` cuts the int64 `ids` into bags, and each id may have an fp32 weight."""

    ids: Tensor
    lengths: Tensor
    weights: Tensor | None = None


class Lanes(NamedTuple):
    """What `route` needs to know of the plan and of the batch's shape.

    There are `layers` entries for each id, and `sorted_lengths` lengths to count. A back end that must know
    beforehand how many entries it sorts makes `room` for that many, and signals NO_ROOM if there are more.
    """

    lanes: Records
    parts: Records
    nodes: Records
    depth: int
    layers: int
    sorted_lengths: int
    room: int = 0


class Routed(NamedTuple):
    """A batch after `route`. Bag `b` is `batch.ids[offsets[b]:offsets[b + 1]]`.

    The rest is set only for lanes that sort. An *entry* is one id in one such lane. For each entry, `part`
    is its part within the lane, or NO_PART or BAD_ID, and `vector` is the number of its vector in that
    part's reply, or -1 if it has none. `rows` and `weights` are to be sent, and the tally says where each
    part's run of them starts. `lengths` counts the ids of each part and bag.
    """

    batch: Batch
    offsets: Tensor
    part: Tensor
    vector: Tensor
    rows: Tensor
    weights: Tensor | None
    lengths: Tensor


class Bags(NamedTuple):
    """All that a holder is asked. Vector `v` is the weighted sum of `rows[offsets[v]:offsets[v + 1]]`.

    Rows are numbered within their store. For dynamic tiles they are raw ids, until they are resolved.
    The host knows that reply `i` is for the ids from `id_edges[i]` on.
    """

    rows: Tensor
    offsets: Tensor
    weights: Tensor | None
    id_edges: Ints


class Vectors(NamedTuple):
    """A step's two flat fp32 buffers. In the backward pass they hold gradients, in the same places."""

    arena: Tensor
    output: Tensor


class DeviceAssembly(NamedTuple):
    """An `Assembly` for one device. `gathers` says whether any of its pieces does."""

    pieces: Records
    blocks: Records
    gathers: bool

    @classmethod
    def of(cls, assembly: Assembly, device: torch.device) -> DeviceAssembly:
        gathers = bool(assembly.pieces["gathers"].any())
        return cls(Records(assembly.pieces, device), Records(assembly.blocks, device), gathers)


class Storage(NamedTuple):
    """A store's flat buffers. `momenta` and `squares` are fp32, and empty if the optimizer has none."""

    shape: StoreShape
    tiles: Records
    weights: Tensor
    momenta: Tensor
    squares: Tensor


class IdMap(NamedTuple):
    """What a store of dynamic tiles keeps beside each row. `coshard.schedule.id_map` explains each."""

    ids: Tensor
    stamps: Tensor
    counts: Tensor
    tags: Tensor

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> IdMap:
        return cls(*(allocate(rows, each, device).zero_() for each in MAP_TYPES))


MAP_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8)


class Resolved(NamedTuple):
    """Each id's row in the store. Of the equal ids that a row has just been given to, the first `is_new`."""

    rows: Tensor
    is_new: Tensor


class FirstValues(NamedTuple):
    """A FIRST_VALUES record for each tile, all of their quantiles, and the optimizer's first state."""

    tiles: Records
    quantiles: Tensor
    accumulator: float


class UpdateRule(NamedTuple):
    """One step of any optimizer. For a row `w` with the summed gradient `g`:

        g = scale * g + l2_decay * w
        squares = squares_kept * squares + squares_gain * g²       (or the mean of g², if squares_per_row)
        g = momenta = momenta_kept * momenta + (1 - momenta_kept) * g
        w = weights_kept * w - rate * g / (sqrt(squares_correction * squares) + eps)

    Without squares there is no division, and without momenta `g` stays as it is.

    An fp16 weight is rounded up or down at random, so that on average no update is lost, however small.
    The draw for the value at position `p` is `(salt + p * NOISE_STRIDE) % NOISE_LEVELS`. The salt is new
    in each step; a salt of -1 rounds to the nearest.
    """

    rate: float
    scale: float = 1.0
    l2_decay: float = 0.0
    weights_kept: float = 1.0
    has_momenta: bool = False
    momenta_kept: float = 0.0
    has_squares: bool = False
    squares_per_row: bool = False
    squares_kept: float = 1.0
    squares_gain: float = 1.0
    squares_correction: float = 1.0
    eps: float = 0.0
    salt: int = -1


# fp32 has 13 bits more than fp16. The stride is odd and near the golden section, so neighbours' draws differ.
NOISE_LEVELS = 2**13
NOISE_STRIDE = 5063
# The gap between fp16 values is HALF_PRECISION times a value's power of two, and never below SMALLEST_HALF.
EXPONENT_BITS = 0x7F800000
HALF_PRECISION = 2.0**-10
SMALLEST_HALF = 2.0**-24
