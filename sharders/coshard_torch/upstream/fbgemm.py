"""fbgemm's private names."""

from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation


def first_accumulator() -> float:
    """The value at which stock sharders would start Adagrad's accumulators.

    fbgemm has no option for it, so frameworks replace the function that makes its buffers.
    """
    if training.apply_split_helper.__module__ == training.__name__:
        return 0.0
    table = (1, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)
    kernel = training.SplitTableBatchedEmbeddingBagsCodegen(
        [table], optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, device="cpu"
    )
    return float(kernel.split_optimizer_states()[0][0])
