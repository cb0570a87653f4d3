"""Seeded random tables and layouts, and plans made of them by hand."""

from itertools import pairwise
from math import prod

import numpy as np

from coshard import Cluster, Mesh, Plan, Replicate, Shard, Topology, Workload
from coshard.placement.layout import Layout, Region
from coshard.topology.files import as_profile
from coshard.topology.settling import resolve


def machine(world_size, local=None, device="cpu", hardware=None, **arguments):
    local = local or world_size
    return resolve(
        Cluster([Topology(local, device, **arguments)] * (world_size // local)), as_profile(hardware)
    )


def plan_of(tables, layouts, world_size, local=None, target="coshard", device="cpu", **settings):
    workload = Workload(**{"batch_size": 8, **settings}, tables=tables)
    by_name = dict(zip(workload.resolved_tables, layouts, strict=True))
    return Plan(workload, machine(world_size, local, device), target, by_name, workload.exchange_dtype)


def layout(ranks, *placements, **travel):
    return Layout((Region(Mesh(ranks), placements),), **travel)


def overlapping(table):
    """Three bands of rows whose columns are cut differently, so that their pieces add to the same output."""
    edges = np.linspace(0, table.num_embeddings, 4).astype(int).tolist()
    return Layout(
        tuple(
            Region(Mesh(list(range(bands))), (Shard(1),), range(*rows))
            for bands, rows in zip((1, 2, 4), pairwise(edges), strict=True)
        )
    )


def random_table(rng, name, **fixed):
    pooling = rng.choice(["sum", "sum", "mean", "sequence"])
    table = {
        "name": name,
        "num_embeddings": rng.choice([1, 3, 10, 37, 300, 40_000]),
        "embedding_dim": rng.choice([1, 4, 6, 8, 16, 32]),
        "pooling_factors": [rng.choice([0.3, 1, 1, 2.5, 9]) for _ in range(rng.choice([1, 1, 2]))],
        "pooling": pooling,
        "access": rng.choice([None, {"zipf": 1.1}]),
    } | fixed
    return {"weighted": table["pooling"] == "sum" and rng.random() < 0.3} | table


def random_mesh(rng, world_size):
    """On a subset of the ranks, in any order."""
    shape = []
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        room = world_size // prod(shape)
        shape.append(rng.choice([room, rng.randint(1, room), min(2, room)]))
    return Mesh(np.reshape(rng.sample(range(world_size), prod(shape)), shape))


def random_placements(rng, mesh, dims=(0, 0, 0, 1), others=(Replicate,)):
    return tuple(
        rng.choice(others)()
        if rng.random() < 0.25 and others
        else Shard(rng.choice(dims), rng.choice([None, 0, 1, 2]), rng.choice([1, 1, 1, 2, 3, 50_000]))
        for _ in mesh.shape
    )


def random_layout(rng, table, world_size):
    """A dynamic table gets no copies, and is cut only between buckets."""
    rows, width = table["num_embeddings"], table["embedding_dim"]
    is_dynamic = bool(table.get("dynamic"))
    rectangles = [(range(rows), range(width))]
    for _ in range(rng.choice([0, 0, 1, 2])):
        rectangle, dim = list(rectangles.pop(rng.randrange(len(rectangles)))), rng.randrange(2)
        span = rectangle[dim]
        for start, stop in pairwise(
            sorted({span.start, rng.choice(span[:: 64 if is_dynamic and not dim else 1]), span.stop})
        ):
            rectangle[dim] = range(start, stop)
            rectangles.append(tuple(rectangle))
    regions = []
    for own_rows, own_columns in rectangles:
        mesh = random_mesh(rng, world_size)
        placements = random_placements(rng, mesh, others=() if is_dynamic else (Replicate,))
        regions.append(Region(mesh, placements, own_rows, own_columns, rng.choice([None] * 5 + [0.2])))
    ways = [("dense", "flat"), ("unique", "flat")]
    if table.get("pooling") != "sequence":
        ways += [("sparse", "flat"), ("dense", "host")]
    return Layout(tuple(regions), *rng.choice(ways))


def random_plan(rng, world_size, local=None, tables=4, **settings):
    described = [random_table(rng, f"t{number}") for number in range(tables)]
    layouts = [random_layout(rng, table, world_size) for table in described]
    return plan_of(described, layouts, world_size, local, **settings)
