"""What a plan needs to know of each of fbgemm's optimizers."""

from typing import Annotated, Literal, NamedTuple, get_args

from coshard.files.schema import choice

# A hardware profile has rates for these.
TimedOptimizer = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]
# Coshard's sharders have kernels for these. Only stock sharders run the others.
NativeOptimizer = Literal[TimedOptimizer, "partial_rowwise_adam"]
Optimizer = Literal[NativeOptimizer, "lamb", "partial_rowwise_lamb", "lars_sgd"]
OptimizerField = Annotated[Optimizer, choice(get_args(Optimizer))]


class Traits(NamedTuple):
    """An optimizer keeps `per_weight` fp32 values for each weight, and `per_row` for each row of a band.

    If it `needs_whole_rows`, it takes a mean or a norm over each row, which bands of columns change.
    """

    timed_as: TimedOptimizer
    per_weight: int = 0
    per_row: int = 0
    needs_whole_rows: bool = False


TRAITS: dict[Optimizer, Traits] = {
    "sgd": Traits("sgd"),
    "adagrad": Traits("adagrad", per_weight=1),
    "rowwise_adagrad": Traits("rowwise_adagrad", per_row=1, needs_whole_rows=True),
    "adam": Traits("adam", per_weight=2),
    "partial_rowwise_adam": Traits("adam", per_weight=1, per_row=1, needs_whole_rows=True),
    "lamb": Traits("adam", per_weight=2, needs_whole_rows=True),
    "partial_rowwise_lamb": Traits("adam", per_weight=1, per_row=1, needs_whole_rows=True),
    "lars_sgd": Traits("adagrad", per_weight=1, needs_whole_rows=True),
}
