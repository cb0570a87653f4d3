"""How the local search is compiled by Numba, so that it compiles in seconds and its calls are cheap."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from coshard.numba_cache import compile_and_keep
from coshard.upstream import WITHOUT_RUNTIME, AttributeTemplate, cgutils, ignore_literals, types

_Function = TypeVar("_Function", bound=Callable[..., Any])
# The search allocates nothing, so it can do without reference counts. These two of the fast flags
# leave every result as it is.
_SETTINGS = WITHOUT_RUNTIME | {"error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": {"nnan", "nsz"}}


def entry_point(function: _Function) -> _Function:
    """It can be called from Python. It is kept on disk, with all that it calls."""
    return cast(_Function, compile_and_keep(function, (Path(__file__).parent,), **_SETTINGS))


def compiled(function: _Function) -> _Function:
    """It is compiled once, and not again for each constant that it is called with."""
    made = numba.njit(no_cpython_wrapper=True, **_SETTINGS)(function)
    ignore_literals(made)
    return cast(_Function, made)


class _Reference(types.Type):
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"reference to {target}")


register_model(_Reference)(models.OpaqueModel)


def _by_reference(_: Any, value: Any) -> Any:
    """A named tuple as one pointer, which is valid until the caller returns. Its fields read as before.

    Numba passes a tuple field by field, and an array as seven words or more. With our dozens of arrays, that
    took most of the time to compile, and to run.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, arguments[0]), cgutils.voidptr_t)

    return _Reference(value)(value), build


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.target.types[reference.target.fields.index(name)]


def _read_field(context: Any, builder: Any, reference: _Reference, address: Any, name: str) -> Any:
    whole = builder.bitcast(address, context.get_value_type(reference.target).as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, whole, 0, reference.target.fields.index(name)))


by_reference: Callable[[Any], Any] = intrinsic(_by_reference)
infer_getattr(_Fields)
lower_getattr_generic(_Reference)(_read_field)
