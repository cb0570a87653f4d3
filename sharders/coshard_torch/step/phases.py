"""Marks the phases of a step for `torch.profiler`, under the names that a plan gives them.

Spans do not nest, so those of one name add up to that phase.
"""

from contextlib import AbstractContextManager, nullcontext

from torch.profiler import record_function

from coshard.cost.timeline import PhaseName
from coshard_torch.upstream.profiler import is_profiling

_UNMARKED = nullcontext()


def phase(name: PhaseName) -> AbstractContextManager[object]:
    return record_function(name.value) if is_profiling() else _UNMARKED
