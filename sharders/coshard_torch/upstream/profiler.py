"""The private names of torch's profiler."""

from torch.autograd import profiler


def is_profiling() -> bool:
    """torch keeps this flag in Python, for all threads, so that it is cheap to ask."""
    return bool(profiler._is_profiler_enabled)
