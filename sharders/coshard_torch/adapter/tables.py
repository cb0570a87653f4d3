"""TorchRec's table configs as Coshard's tables."""

from __future__ import annotations

from typing import Any

from coshard.errors import InputError
from coshard.files.document import Document
from coshard.files.schema import validate
from coshard.workload.table import Table
from coshard_torch.upstream.torchrec import stashes_weights


def refuse_stashing(config: Any) -> None:
    if stashes_weights(config):
        raise InputError(
            f"table {config.name!r}: Coshard's sharders keep a table where its plan has it, so stash_weights "
            "would free no memory; turn it off, or use TorchRec's sharders"
        )


def table_of(config: Any, weighted: bool, **fields: Any) -> Table:
    """From an `EmbeddingBagConfig` or an `EmbeddingConfig`. `fields` add to what it says."""
    if getattr(config, "use_virtual_table", False):
        raise InputError(
            f"table {config.name!r}: use_virtual_table is not supported; use TorchRec's sharders"
        )
    if config.data_type.name not in ("FP32", "FP16"):
        raise InputError(
            f"table {config.name!r}: the data_type {config.data_type.name} cannot be trained; "
            "use FP32 or FP16"
        )
    features = config.feature_names or [config.name]
    data = {
        "name": config.name,
        "num_embeddings": config.num_embeddings,
        "embedding_dim": config.embedding_dim,
        "data_type": config.data_type.name,
        "pooling": config.pooling.name if hasattr(config, "pooling") else "sequence",
        "weighted": weighted,
        "features": features,
        "pooling_factors": [1.0] * len(features),
    }
    return validate(Table, Document(f"table {config.name!r}", data | fields))
