import math

import pytest

import coshard
from coshard import Cluster, HardwareProfile, InputError, Topology
from coshard.topology.files import read_preset, read_topology
from coshard.topology.presets import preset_names
from coshard.topology.settling import resolve

GIB = 1024**3
DEFAULTS = {
    "hbm_mem_bw": 897 * GIB / 1000,
    "ddr_mem_bw": 51 * GIB / 1000,
    "hbm_to_ddr_mem_bw": 32 * GIB / 1000,
    "intra_host_bw": 600 * GIB / 1000,
    "inter_host_bw": 12.5 * GIB / 1000,
    "bwd_compute_multiplier": 2,
    "weighted_feature_bwd_compute_multiplier": 1,
    "uneven_sharding_perf_multiplier": 1,
}
UNSET = {
    "hbm_cap": GIB,
    "ddr_cap": GIB,
    "local_world_size": 4,
    "custom_topology_data": {"hbm_cap": [GIB] * 8},
}


@pytest.mark.parametrize("device", ["npu", "cuda", "cpu"])
def test_defaults(device):
    topology = Topology(world_size=8, compute_device=device)
    assert {name: getattr(topology, name) for name in DEFAULTS} == DEFAULTS
    assert (topology.hbm_cap, topology.ddr_cap, topology.local_world_size) == (32 * GIB, 128 * GIB, 8)


@pytest.mark.parametrize("device", ["npu", "cuda", "cpu"])
@pytest.mark.parametrize("world_size", [0, 9, -1, True, 2.0, "2", None])
def test_world_size_is_an_int_from_1_to_8(device, world_size):
    with pytest.raises(ValueError, match=r"world_size must be an int in \[1, 8\]"):
        Topology(world_size, device)


@pytest.mark.parametrize(("name", "value"), [*UNSET.items(), *((name, 3.0) for name in DEFAULTS)])
def test_an_npu_keeps_every_default(name, value):
    with pytest.raises(ValueError, match=f"{name} must be {'None' if name in UNSET else '[0-9.]+'} on npu"):
        Topology(8, "npu", **{name: value})
    assert getattr(Topology(8, "cuda", **{name: value}), name) is not None


def test_an_npu_takes_its_defaults_spelled_out():
    assert Topology(8, "npu", **DEFAULTS, **dict.fromkeys(UNSET)) == Topology(8, "npu")


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan, True, "fast"])
def test_rates_are_finite_and_positive(name, value):
    with pytest.raises(ValueError, match=name):
        Topology(2, "cuda", **{name: value})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Topology(8, "cuda", local_world_size=3), "divides world_size=8"),
        (lambda: Topology(8, "tpu"), "compute_device must be one of npu, cuda, cpu"),
        (lambda: Topology(2, "cuda", custom_topology_data={"hbm_cap": [1]}), "needs 2 sizes"),
        (lambda: Cluster([Topology(8, "cuda"), Topology(4, "cuda")]), "differ in world_size"),
        (lambda: Cluster([]), "non-empty"),
        (lambda: read_topology("h10"), "did you mean 'h100'"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_an_argument_beats_the_profile_which_beats_the_default():
    machine = resolve(
        Topology(8, "cuda", hbm_mem_bw=DEFAULTS["hbm_mem_bw"], hbm_cap=GIB), HardwareProfile.preset("h100")
    )
    assert (machine.hbm_mem_bw, machine.hbm_cap) == (DEFAULTS["hbm_mem_bw"], (GIB,))
    assert machine.intra_host_bw == 450e6
    assert machine.ddr_mem_bw == DEFAULTS["ddr_mem_bw"]


def test_a_910b_is_planned_with_its_own_memory_and_mesh():
    machine = resolve(Topology(8, "npu"), HardwareProfile.preset("ascend-910b"))
    assert machine.hbm_cap == (64 * GIB,)
    assert (resolve(Topology(2, "npu"), HardwareProfile.preset("ascend-910b")).near_bw, machine.near_bw) == (
        28e6,
        196e6,
    )
    assert (machine.width_multiple, machine.host_memory) == (8, False)


def test_hosts_may_differ_in_memory():
    machine = resolve(Cluster([Topology(2, "cuda", hbm_cap=GIB), Topology(2, "cuda")], inter_host_bw=5e6))
    assert machine.capacity(0)[:, 0].tolist() == [GIB, GIB, 32 * GIB, 32 * GIB]
    assert (machine.hosts, machine.inter_host_bw) == (2, 5e6)


@pytest.mark.parametrize("name", preset_names())
def test_every_figure_of_a_preset_has_a_source(name):
    profile = read_topology(name).hardware or HardwareProfile()
    assert set(profile.sources) == set(profile.to_data()) - {"name", "sources"}


def test_a_file_takes_units_and_a_presets_name(tmp_path):
    path = tmp_path / "ours.yaml"
    path.write_text(
        "Compute_Device: CUDA\nhosts: 2\nhbm_cap: 40GB\ninter_host_bw: 200 Gb/s\nhardware: h100\n"
    )
    machine = read_topology(path).machine(world_size=4)
    assert (machine.world_size, machine.hbm_cap, machine.inter_host_bw) == (8, (40 * 10**9,), 25e6)
    assert machine.hbm_mem_bw == 3.35e9


def test_a_files_npu_is_locked_too(tmp_path):
    (tmp_path / "npu.yaml").write_text("compute_device: npu\nhbm_cap: 64 GiB\n")
    with pytest.raises(InputError, match=r"npu\.yaml: hbm_cap must be None on npu"):
        read_topology(tmp_path / "npu.yaml")


def test_explicit_arguments_scale_a_presets_measured_rates():
    def rates(**arguments):
        return resolve(Topology(8, "cuda", **arguments), HardwareProfile.preset("h100")).rates

    plain, slow_backward, slow_memory = rates(), rates(bwd_compute_multiplier=4), rates(hbm_mem_bw=3.35e9 / 2)
    assert (slow_backward.lookup_byte, slow_backward.update_id["sgd"]) == (
        plain.lookup_byte,
        2 * plain.update_id["sgd"],
    )
    assert slow_memory.lookup_byte == pytest.approx(2 * plain.lookup_byte)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in preset_names()
        if read_preset(name).hardware and read_preset(name).compute_device != "cpu"
    ],
)
def test_a_devices_memory_is_in_binary_units(name):
    assert HardwareProfile.preset(name).hbm_cap % 2**20 == 0


def test_a_910c_has_its_fast_links_only_within_its_own_host():
    machine = read_preset("ascend-910c").machine(hosts=4)
    assert (machine.pod_ranks, machine.near_bw, machine.inter_host_bw) == (16, 196e6, 24.5e6)


def test_cpu_ranks_take_the_measured_profile_for_all_that_their_topology_leaves_unstated():
    table = {
        "name": "t",
        "num_embeddings": 10**6,
        "embedding_dim": 128,
        "constraints": {"layouts": ["row_wise"]},
    }
    workload = coshard.Workload(batch_size=1024, tables=[table])
    measured = HardwareProfile.preset("cpu-measured")
    ours = coshard.make_plan(workload, Topology(4, "cpu"))
    stock = coshard.make_plan(workload, Topology(4, "cpu"), target="torchrec")
    assert (ours.machine.intra_host_bw, ours.machine.rates) == (measured.intra_host_bw, measured.rates)
    assert (stock.machine.intra_host_bw, stock.machine.rates) == (Topology(4, "cpu").intra_host_bw, None)
    # Each id's vector comes from one rank, where a plain exchange has one from all four.
    assert ours.traffic().sum() / stock.traffic().sum() == pytest.approx(1 / 4, abs=0.01)
    stated = coshard.make_plan(workload, Topology(4, "cpu", intra_host_bw=1e5, ddr_cap=2**34)).machine
    assert (stated.intra_host_bw, stated.all_reduce_bw, stated.ddr_cap) == (1e5, None, (2**34,))
