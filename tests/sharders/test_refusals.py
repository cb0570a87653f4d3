"""Each guard of the torch side, set off by the least input that does it. The pattern is from its message."""

from dataclasses import replace
from functools import partial
from importlib.metadata import EntryPoint
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig, TrackingMode
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import BasicCommsBandwidths
from torchrec.distributed.types import KeyValueParams, ShardingEnv, ShardingPlan
from torchrec.modules.embedding_tower import EmbeddingTower

import coshard
import coshard_torch
from coshard import InputError, Mesh, Shard
from coshard_torch import Planner, comm, load_checkpoint, save_checkpoint, sharding_plan, tensors
from coshard_torch.adapter.inputs import BatchReader
from coshard_torch.comm.devices import load_device
from coshard_torch.planning.collections import describe_tables, find_collections
from coshard_torch.serving.exporting import export_checkpoint
from coshard_torch.upstream.torch import apply_optimizer_in_backward
from tests.support.commands import on_ranks
from tests.support.devices import needs_interpreter, needs_torchrec
from tests.support.layouts import layout, machine, plan_of
from tests.support.models import SHAPES, TABLES, Model, bags_of, sharded
from tests.support.ranks import outcomes_of, run_ranks

GPUS = coshard.Topology(2, "cuda")
WHOLE = [layout([0]), layout([1])]
by_message = partial(pytest.mark.parametrize, ids=lambda value: value if isinstance(value, str) else "")


def planned(sharders=None, model=None, topology=GPUS, **arguments):
    """Table b takes the `ParameterConstraints` in `wanted`."""
    constraints = {"b": ParameterConstraints(**arguments.pop("wanted", {}))}
    planner = Planner(topology, constraints=constraints, **arguments)
    planner.plan(model or Model(device="meta"), sharders)
    return planner.last_plan


def ours(**wanted):
    return planned(coshard_torch.sharders(), wanted=wanted)


def stock_plan(**wanted):
    return Planner(GPUS, constraints={"b": ParameterConstraints(**wanted)}).plan(Model(device="meta"))


class Unpriced(EmbeddingEnumerator):
    def populate_estimates(self, options):
        pass


class Cubes(EmbeddingEnumerator):
    def enumerate(self, module, sharders):
        for option in (options := super().enumerate(module, sharders)):
            option._tensor = option.tensor.unsqueeze(2)
        return options


class OwnLinks(BasicCommsBandwidths):
    pass


class OwnSharder(EmbeddingBagCollectionSharder):
    def compute_kernels(self, sharding_type, compute_device_type):
        return ["unheard_of"]


KEY_VALUE = {"compute_kernels": ["key_value"]}


def with_two_optimizers():
    model = Model(optimizer=torch.optim.SGD)
    apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {})
    return model


def with_config(**fields):
    model = Model(device="meta")
    vars(model.sparse.embedding_bag_configs()[0]).update(fields)
    return model


@by_message(
    ("call", "message"),
    [
        (lambda: coshard_torch.workload_of(torch.nn.Linear(1, 1)), "no module that these sharders shard"),
        (
            lambda: describe_tables(
                find_collections(
                    EmbeddingTower(Model().sparse, torch.nn.Identity()), [EmbeddingTowerSharder()]
                ),
                8,
                {},
                "cpu",
            ),
            "does not model a EmbeddingTower",
        ),
        (lambda: ours(pooling_factors=[1, 2, 3]), "table 'b': pooling_factors lists 3"),
        (lambda: ours(key_value_params=KeyValueParams()), "key_value_params is not supported"),
        (lambda: ours(device_group="cpu"), "not the topology's device"),
        (lambda: ours(**KEY_VALUE), "are not supported"),
        (lambda: ours(sharding_types=["row_wise"], compute_kernels=["dense"]), "runs none of"),
        (lambda: planned(coshard_torch.sharders(), with_config(use_virtual_table=True)), "use_virtual_table"),
        (
            lambda: planned(coshard_torch.sharders(), with_config(data_type=torchrec.DataType.INT8)),
            "be trained",
        ),
        (lambda: planned(model=with_two_optimizers()), "several optimizers"),
        (lambda: planned([OwnSharder()]), "TorchRec has no way to shard"),
        (lambda: planned(enumerator=Unpriced(Topology(2, "cuda"), 8)), "without its perf"),
        (lambda: planned(enumerator=Cubes(Topology(2, "cuda"), 8)), "only matrices"),
        (lambda: planned(storage_reservation=FixedPercentageStorageReservation(1)), "leaves no memory"),
        (
            lambda: planned(topology=Topology(2, "cuda", generalized_comms_bandwidths=OwnLinks())),
            "two bandwidths",
        ),
        (lambda: planned(topology=None), "no job is running"),
        (lambda: Planner(GPUS).collective_plan(Model()), "needs a running job"),
        (lambda: planned(start_from=ShardingPlan({})), "none of the model's tables"),
        (
            lambda: planned(
                start_from=stock_plan(sharding_types=["data_parallel"]),
                wanted={"sharding_types": ["row_wise"]},
            ),
            "is data-parallel in start_from",
        ),
        (
            lambda: planned(start_from=stock_plan(compute_kernels=["fused"]), wanted=KEY_VALUE),
            "has the kernel fused",
        ),
        (lambda: sharding_plan(planned(wanted=KEY_VALUE), Model()), "a plan file does not hold"),
        (lambda: coshard_torch.import_plan(stock_plan(**KEY_VALUE), Model(), GPUS), "has no counterpart"),
        (lambda: coshard_torch.import_plan(ShardingPlan({}), Model(), GPUS), "table 'a': .* has no entry"),
        (lambda: sharding_plan(plan_of(TABLES[:1], WHOLE[:1], 2), Model()), "'b' is not in the plan"),
        (
            lambda: sharding_plan(plan_of(TABLES, WHOLE, 2), Model(shapes={"a": SHAPES["a"]})),
            "not in the model",
        ),
        (lambda: sharding_plan(plan_of(TABLES, WHOLE, 2), Model(shapes={"a": (5, 4)})), "has the shape"),
        (lambda: sharding_plan(plan_of(TABLES, WHOLE, 2, None, "torchrec", "npu"), Model()), "torch_npu"),
        (lambda: coshard_torch.reshard(Model(), plan_of(TABLES, WHOLE, 2)), "only Coshard's sharders"),
        (lambda: coshard_torch.sharders(bad_ids="clip"), "bad_ids must be one of"),
        (lambda: load_device("npu").select(0), "NPUs need torch_npu"),
        (lambda: comm.metering().__enter__(), "metering needs"),
    ],
)
def test_a_bad_call_without_a_job(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("entries", "message"),
    [([], "is not registered"), ([EntryPoint("cpu", "os:name", "")], "must be a coshard_torch.comm.Device")],
)
def test_a_device_that_is_badly_installed(monkeypatch, entries, message):
    monkeypatch.setattr("coshard_torch.comm.devices.entry_points", lambda **_: entries)
    with pytest.raises(InputError, match=message):
        load_device("cpu")


@needs_torchrec((1, 8), "knows no disks")
def test_tables_on_disks_that_are_too_small():
    model, wanted = (
        Model(device="meta", shapes={"b": (10**7, 128)}),
        KEY_VALUE | {"sharding_types": ["table_wise"]},
    )
    with pytest.raises(coshard.NoPlanError):
        planned(model=model, topology=Topology(2, "cuda", ssd_cap=2**20), wanted=wanted)


def jagged(bags_by_key=None, inverse=None, device="cpu", **others):
    ids = torch.zeros(3, dtype=torch.long, device=device)
    return KeyedJaggedTensor(
        ["a"],
        ids,
        lengths=torch.ones_like(ids),
        stride_per_key_per_rank=bags_by_key,
        inverse_indices=inverse,
        **others,
    )


@by_message(
    ("given", "message"),
    [
        ({}, "pass a KeyedJaggedTensor"),
        (jagged(device="meta"), "has its ids on meta"),
        (jagged(), "has no weights"),
        (jagged(weights=torch.ones(2)), "weights of the shape"),
        (jagged([[3]], (["a"], torch.tensor([0])), weights=torch.ones(3)), "a row for each key"),
        (jagged([[3]], (["a"], torch.tensor([[3]])), weights=torch.ones(3)), "past the bags"),
    ],
)
def test_a_bad_batch(given, message):
    with pytest.raises(InputError, match=message):
        BatchReader(["a"], pooled=True, weighted=True, device=torch.device("cpu")).read(given)


def exported(model, folder, dtype=None, workload=None, output="out"):
    save_checkpoint(folder / "saved", model)
    export_checkpoint(folder / "saved", folder / output, dtype, [], workload, lambda text: None)


def loaded(saved, model, folder, **arguments):
    save_checkpoint(folder, saved)
    load_checkpoint(folder, model, **arguments)


def plain(folder, damage=None, value=None):
    """A checkpoint without a manifest, one of whose files is then cut short."""
    dcp.save(
        {"sparse.embedding_bags.a.weight": torch.ones(4, 8) if value is None else value},
        checkpoint_id=folder / "saved",
    )
    for path in (folder / "saved").glob(damage or "nothing"):
        path.write_bytes(path.read_bytes()[:20])
    export_checkpoint(folder / "saved", folder / "out", None, [], None, lambda text: None)


def with_buffer(value):
    model = Model()
    model.register_buffer("extra", value)
    return model


HASHED = coshard.Workload(
    batch_size=1,
    tables=[TABLES[0] | {"num_embeddings": 7}],
    data={"hash_version": 1, "ids": {"a": {"salt": 0}}},
)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@by_message(
    ("call", "message"),
    [
        (
            lambda at: save_checkpoint(at, Model(), extra={"x": object()}),
            "cannot be read without running code",
        ),
        (lambda at: save_checkpoint(at, Model(), extra={"x": lambda: 0}), "extra 'x' cannot be saved"),
        (lambda at: save_checkpoint(at, Model(), extra={1: 2}), "must be text, not 1"),
        (lambda at: save_checkpoint(at, Model(), stateful={"x": 3}), "has no state_dict"),
        (lambda at: save_checkpoint(at, Model(), keep=0), "keep must be at least 1"),
        (lambda at: save_checkpoint(save_checkpoint(at, Model()), Model()), "this is one checkpoint"),
        (lambda at: loaded(with_buffer(torch.ones(2)), with_buffer(torch.ones(3)), at), "has the shape"),
        (lambda at: loaded(Model(), Model(shapes={"c": (9, 16)}), at, tables="c"), "'c' to load into"),
        (lambda at: exported(torch.nn.Linear(1, 1), at), "has no embedding tables"),
        (lambda at: exported(Model(shapes={"a": (4, 6)}), at, "int8"), "needs a multiple of 4"),
        (lambda at: exported(Model(), at, workload=HASHED), "hashed into 7"),
        (lambda at: exported(with_buffer(torch.ones(1) * 1j), at), "cannot be exported"),
        (
            lambda at: exported(Model(), at, output="saved/checkpoint-000001/coshard.json/out"),
            "cannot write it",
        ),
        (lambda at: export_checkpoint(at, at / "out", None, [], None, print), "no checkpoint has been saved"),
        (lambda at: plain(at, ".metadata"), "not a readable checkpoint"),
        (lambda at: plain(at, "*.distcp"), "missing or truncated"),
        (lambda at: plain(at, value=torch.ones(4, 8, dtype=torch.uint8)), "quantised already"),
        (lambda at: exported(Model(), at, workload=HASHED.replace(data=None)), "says of none of its tables"),
    ],
)
def test_a_bad_checkpoint_or_export(tmp_path, call, message):
    with pytest.raises(InputError, match=message):
        call(tmp_path)


def bad_calls_in_a_job(group, folder):
    one, model = torch.ones(3), Model(optimizer=torch.optim.SGD)
    model.top = torch.nn.Linear(1, 1)
    model = sharded(model, WHOLE, group)
    comm.create_group("pair", [0, 1])
    save_checkpoint(folder / "0", model)

    def backward_twice():
        output = model.module(bags_of(range(2))).values()
        for _ in range(2):
            output.backward(output.detach())

    def shard(plan=None, env=None, **options):
        sharders, model = coshard_torch.sharders(**options), Model(optimizer=None)
        plan = plan or sharding_plan(plan_of(TABLES, WHOLE, 2), model, sharders)
        return DistributedModelParallel(model, env, plan=plan, sharders=sharders)

    def changed(**fields):
        plan = sharding_plan(plan_of(TABLES, WHOLE, 2), Model())
        plan.plan["sparse"]["a"] = replace(plan.plan["sparse"]["a"], **fields)
        return plan

    def load_dtensors_of_another_plan():
        env = ShardingEnv.from_process_group(group.process_group)
        env.output_dtensor = True
        one, other = (shard(changed(layout=layout(ranks, Shard(0))), env) for ranks in ([0, 1], [1, 0]))
        one.load_state_dict(other.state_dict())

    def load(value):
        model.module.sparse.state_dicts.write(0, 0, value)

    calls = {
        "has the ranks 0 to 1": lambda: group.to_world_rank(2),
        "does not split 3 rows": lambda: group.start_all_to_all(one, [1, 1], [1, 1]),
        "cannot send to itself": lambda: group.send(one, group.rank),
        "needs 2 tensors": lambda: group.all_to_all([one]),
        "cannot be split equally": lambda: group.reduce_scatter(one),
        "op must be": lambda: group.all_reduce(one, "mean"),
        "joined a job already": comm.init,
        "exists already": lambda: comm.create_group("pair", [0]),
        "needs distinct ranks": lambda: comm.create_group("other", [0, 0]),
        "cannot be destroyed": lambda: comm.destroy_group("world"),
        "must hold": lambda: tensors.PlacedTensor(one, (4,), Mesh([0, 1]), (Shard(0),), group),
        "a scalar has no dim": lambda: tensors.shard(torch.tensor(1), Mesh([0]), []),
        "the mesh has rank 2": lambda: tensors.shard(one, Mesh([1, 2]), [Shard(0)]),
        "see different checkpoints": lambda: load_checkpoint(folder / str(group.rank), model),
        "pooling_factors lists 3": lambda: Planner(
            constraints={"b": ParameterConstraints(pooling_factors=[1] * 3)}
        ).collective_plan(Model()),
        "has run already": backward_twice,
        "only lr can change": lambda: model.module.sparse.fused_optimizer.update_hyper_parameters({"eps": 1}),
        "the optimizer LAMB is not supported": lambda: shard(fused_params={"optimizer": EmbOptimType.LAMB}),
        "need one process group": lambda: coshard_torch.sharders()[0].shard(
            Model().sparse, {}, ShardingEnv.from_local(2, 0)
        ),
        "does not suit table 'a'": lambda: shard(changed(layout=layout([5]))),
        "differ in their output_dtype": lambda: shard(
            changed(fused_params={"output_dtype": torchrec.DataType.FP16})
        ),
        "table 'a': expected a tensor": lambda: load("rows"),
        "table 'a': expected the shape": lambda: load(one),
        "shards are those of another plan": load_dtensors_of_another_plan,
        "use ID_ONLY": lambda: model.init_torchrec_delta_tracker(DeltaTrackerConfig(TrackingMode.EMBEDDING)),
    }
    missed = {}
    for message, call in calls.items():
        try:
            missed[message] = call()
        except Exception as error:
            missed |= (
                {} if isinstance(error, coshard.CoshardError) and message in str(error) else {message: error}
            )
    return repr(missed)


def with_faulty_triton(group):
    with mock.patch("coshard_torch.diagnostics.start_up._fault", return_value="it is wrong"):
        sharded(Model(), [layout([0])] * 2, group, kernel="triton")


@needs_interpreter
def test_triton_by_name_must_pass_its_check():
    (outcome,) = outcomes_of(1, with_faulty_triton, standin={"triton": True})
    assert "failed its check on rank 0: it is wrong; pass kernel='auto'" in outcome.message


def test_bad_calls_in_a_job(tmp_path):
    assert run_ranks(2, bad_calls_in_a_job, tmp_path) == ["{}"] * 2


@by_message(
    ("command", "message"),
    [
        ("export saved a -o out", "put --tables before"),
        ("export saved -o out --tables ,", "names no table"),
        ("train --plan huge.json --workload w.json", "a plan holds its workload"),
        ("train --plan pinned.json", "but pinned to"),
        ("train --plan huge.json", "try the plan with --max-rows"),
        ("train --plan serving.json", "is for inference"),
        ("train --lr 1e38 --steps 20", "lower --lr"),
    ],
)
def test_a_bad_command(tmp_path, command, message):
    vast, table = machine(1, ddr_cap=2**60), TABLES[0]
    plans = {
        "huge": plan_of([table | {"num_embeddings": 10**13}], WHOLE[:1], 1),
        "pinned": plan_of([table | {"constraints": {"ranks": [1]}}], WHOLE[:1], 2),
        "serving": plan_of([table], WHOLE[:1], 1, inference=True),
    }
    for name, plan in plans.items():
        (replace(plan, machine=vast) if name == "huge" else plan).save(tmp_path / f"{name}.json")
    module, *words = (tmp_path / each if each.endswith(".json") else each for each in command.split())
    done = on_ranks(1, f"coshard_torch.{module}", *words)
    assert done.returncode
    assert message in done.stderr
    assert "Traceback" not in done.stderr
