"""TorchRec's private names."""

from typing import Any

from torchrec.distributed import comm_ops
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.model_tracker import model_delta_tracker
from torchrec.distributed.planner.types import BasicCommsBandwidths, CustomTopologyData
from torchrec.distributed.shards_wrapper import LocalShardsWrapper
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

__all__ = [
    "BaseEmbeddingSharder",
    "BasicCommsBandwidths",
    "CustomTopologyData",
    "KJTListSplitsAwaitable",
    "LocalShardsWrapper",
    "divides_gradients",
    "get_embedding_names_by_table",
    "let_trackers_see",
    "maybe_td_to_kjt",
    "optimizer_type_to_emb_opt_type",
    "process_group_of",
    "stock_output_keys",
    "tracking_mode",
]


def divides_gradients() -> bool:
    """Whether gradients are divided by the world size: `comm_ops.set_gradient_division`."""
    return bool(comm_ops.GRADIENT_DIVISION)


def let_trackers_see(*module_types: type) -> None:
    """TorchRec's delta tracker passes over every module whose type is not on its list."""
    model_delta_tracker.SUPPORTED_MODULES += module_types


def tracking_mode(tracker: Any) -> str:
    return str(tracker._mode.name)


def process_group_of(module: Any) -> Any:
    """Of a `DistributedModelParallel` or a stock sharded module: the group of all ranks that it spans."""
    env = getattr(module, "_env", None)
    return getattr(env, "global_pg", None) or getattr(env, "process_group", None)


def stock_output_keys(module: Any) -> list[str]:
    """The keys of an `EmbeddingBagCollection`'s output, stock-sharded or not, in their order."""
    return list(module._embedding_names)
