"""Refuses the settings of TorchRec's pipelines that a step cannot run under, before their first batch."""

from coshard.errors import InputError
from coshard_torch.upstream.pipelines import calling_pipeline, compiles_backward_whole, looks_up_in_thread


def check_calling_pipeline(ranks: int) -> None:
    pipeline = calling_pipeline()
    name = type(pipeline).__name__
    if compiles_backward_whole(pipeline):
        raise InputError(
            f"{name} asks for the backward pass as one graph, and the tables are updated between graphs; "
            'before you make the pipeline, set model._compiled_autograd_options = {"fullgraph": False}'
        )
    if looks_up_in_thread(pipeline) and ranks > 1:
        raise InputError(
            f"{name} would look ids up in a second thread, and on several ranks the two threads' messages "
            "could be mixed; pass multi_thread=False"
        )
