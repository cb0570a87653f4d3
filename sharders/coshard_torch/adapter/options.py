"""Reads a table's optimizer as TorchRec does: `fused_params`, then `apply_optimizer_in_backward`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from coshard.errors import InputError
from coshard.workload.optimizers import TRAITS, NativeOptimizer, Optimizer
from coshard_torch.tables.optimizer import OptimizerSpec
from coshard_torch.upstream.torch import declared_optimizers
from coshard_torch.upstream.torchrec import optimizer_type_to_emb_opt_type

# By the names of fbgemm's EmbOptimType.
_OPTIMIZERS: dict[str, NativeOptimizer] = {
    "SGD": "sgd",
    "EXACT_SGD": "sgd",
    "EXACT_ADAGRAD": "adagrad",
    "ROWWISE_ADAGRAD": "rowwise_adagrad",
    "EXACT_ROWWISE_ADAGRAD": "rowwise_adagrad",
    "ADAM": "adam",
    "PARTIAL_ROWWISE_ADAM": "partial_rowwise_adam",
}
# Only stock sharders run these. One that a workload has no name for goes by one with as much state.
_STOCK_OPTIMIZERS: dict[str, Optimizer] = {
    "LAMB": "lamb",
    "PARTIAL_ROWWISE_LAMB": "partial_rowwise_lamb",
    "LARS_SGD": "lars_sgd",
    "NONE": "sgd",
    "EXACT_ROWWISE_WEIGHTED_ADAGRAD": "rowwise_adagrad",
    "EMAINPLACE_ROWWISE_ADAGRAD": "rowwise_adagrad",
    "ENSEMBLE_ROWWISE_ADAGRAD": "partial_rowwise_adam",
}
_FOR_FBGEMM = (
    "cache_algorithm",
    "cache_precision",
    "cache_reserved_memory",
    "cache_sets",
)
_WITHOUT_EFFECT = (
    # The plan decides these.
    "cache_load_factor",
    "enforce_hbm",
    # Ids are always checked, and a cache is filled when its rows are looked up.
    "bounds_check_mode",
    "prefetch_pipeline",
    "multipass_prefetch_config",
    # These choose among torch's own kernels.
    "foreach",
    "fused",
    # The collection applies this to its whole output.
    "output_dtype",
)
_OUTPUT_TYPES = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}


def fused_options(parameter: Tensor, fused_params: Mapping[str, Any] | None) -> dict[str, Any]:
    options = dict(fused_params or {})
    declared = declared_optimizers(parameter)
    if len(declared) > 1:
        raise InputError("it has several optimizers applied in backward; keep one")
    for optimizer_class, arguments in declared:
        try:
            options |= arguments | {"optimizer": optimizer_type_to_emb_opt_type(optimizer_class)}
        except ValueError:
            raise InputError(f"{optimizer_class.__name__} cannot be fused; use {_supported()}") from None
    return options


def planned_optimizer(options: Mapping[str, Any]) -> Optimizer:
    """An unknown one is planned as Adam, which has the most state."""
    name = _optimizer_name(options)
    return _OPTIMIZERS.get(name) or _STOCK_OPTIMIZERS.get(name, "adam")


def needs_whole_rows(options: Mapping[str, Any]) -> bool:
    return TRAITS[planned_optimizer(options)].needs_whole_rows


def optimizer_spec(options: Mapping[str, Any], frozen: bool, accumulator: float = 0.0) -> OptimizerSpec:
    """`accumulator` is where Adagrad starts, unless the options say."""
    if (name := _OPTIMIZERS.get(_optimizer_name(options))) is None:
        raise InputError(f"the optimizer {_optimizer_name(options)} is not supported; use {_supported()}")
    left = {key: value for key, value in options.items() if key not in ("optimizer", *_WITHOUT_EFFECT)}
    default = OptimizerSpec()
    betas = left.pop("betas", (left.pop("beta1", default.betas[0]), left.pop("beta2", default.betas[1])))
    decay = left.pop("weight_decay", 0.0)
    mode = getattr(left.pop("weight_decay_mode", None), "name", "NONE")
    is_adam = "adam" in name
    clips = left.pop("gradient_clipping", False)
    limit = left.pop("max_gradient", 1.0)
    if decay and not is_adam and (name != "rowwise_adagrad" or mode not in ("L2", "DECOUPLE")):
        raise InputError(
            "TorchRec's kernels would silently ignore this weight_decay; it works with Adam, "
            "and with row-wise Adagrad given a weight_decay_mode of L2 or DECOUPLE"
        )
    spec = OptimizerSpec(
        name,
        lr=float(left.pop("lr", left.pop("learning_rate", default.lr))),
        eps=float(left.pop("eps", default.eps)),
        betas=(float(betas[0]), float(betas[1])),
        weight_decay=float(decay),
        decoupled_decay=is_adam or mode != "L2",
        initial_accumulator=float(left.pop("initial_accumulator_value", accumulator))
        if "adagrad" in name
        else 0.0,
        max_gradient=float(limit) if clips else math.inf,
        frozen=frozen,
        stochastic_rounding=bool(left.pop("stochastic_rounding", True)),
        fbgemm_options=tuple((key, left.pop(key)) for key in _FOR_FBGEMM if key in left),
    )
    for key, value in left.items():
        if value and getattr(value, "name", None) != "FP32":
            raise InputError(f"the optimizer option {key}={value!r} is not supported; remove it")
    return spec


def output_dtype(options: Mapping[str, Any]) -> torch.dtype:
    wanted = options.get("output_dtype") or "FP32"
    if (name := str(getattr(wanted, "name", wanted)).upper()) not in _OUTPUT_TYPES:
        raise InputError(f"the output_dtype {name} is not supported; use {', '.join(_OUTPUT_TYPES)}")
    return _OUTPUT_TYPES[name]


def _optimizer_name(options: Mapping[str, Any]) -> str:
    optimizer = options.get("optimizer", "EXACT_SGD")
    return str(getattr(optimizer, "name", optimizer)).upper()


def _supported() -> str:
    return "SGD, Adagrad, row-wise Adagrad, Adam or partial row-wise Adam"
