"""Times of fbgemm's kernels that others measured on GPUs and published. All tables are fp32."""

from typing import NamedTuple

import coshard


class Timed(NamedTuple):
    """Alike tables on one GPU. `ids` and `bags` are for each table, and a table without bags is unpooled.

    `cache` is None for device memory, and otherwise the share of a table in host memory that is cached.
    """

    preset: str
    tables: int
    rows: int
    width: int
    ids: float
    optimizer: str
    lookup_ms: float
    update_ms: float | None
    cache: float | None = None
    bags: int | None = None
    zipf: float | None = None
    weighted: bool = False

    def workload(self) -> coshard.Workload:
        batch_size = self.bags or round(self.ids)
        constraints = {"layouts": "table_wise", "exchanges": "dense", "memory": "device"}
        if self.cache is not None:
            constraints |= {"memory": "host", "host_cache": self.cache}
        table = {
            "num_embeddings": self.rows,
            "embedding_dim": self.width,
            "pooling": "sum" if self.bags else "sequence",
            "pooling_factors": [self.ids / batch_size],
            "access": self.zipf and {"zipf": self.zipf},
            "weighted": self.weighted,
            "constraints": constraints,
        }
        tables = [{"name": f"t{number}", **table} for number in range(self.tables)]
        return coshard.Workload(batch_size=batch_size, optimizer=self.optimizer, reserve=0, tables=tables)


def _unpooled(rows, ids, cache, sgd, adam, tables=1):
    """NVIDIA's benchmark, on an H100. Each optimizer has the ms of the lookup and of the update."""
    return [
        Timed("h100", tables, rows, 128, ids, optimizer, *times, cache=cache, zipf=1.05)
        for optimizer, times in (("sgd", sgd), ("adam", adam))
    ]


def _traced(preset, tables, rows, width, bags, ids, times, weighted=False):
    """A trace gives totals, so the tables are taken to be alike, and their ids uniform."""
    shape = (tables, rows // tables, width, ids / tables)
    return Timed(preset, *shape, "rowwise_adagrad", *times, bags=bags, weighted=weighted)


# By source: the pages of corelib/dynamicemb/benchmark at four commits of NVIDIA/recsys-examples, and two
# profiler traces among the tests' data of facebookresearch/HolisticTraceAnalysis at f4d0062c (MIT).
SOURCES = {
    "recsys-examples at 6f7281aa": [
        *_unpooled(2**23, 2**16, 0.125, sgd=(0.2897, 0.2335), adam=(0.2943, 0.9045)),
        *_unpooled(2**23, 2**16, 0.0, sgd=(0.4965, 0.4949), adam=(0.5003, 1.1593)),
        *_unpooled(2**23, 2**20, 0.125, sgd=(2.6006, 0.7010), adam=(2.6029, 7.1274)),
        *_unpooled(2**23, 2**20, 0.0, sgd=(7.5251, 3.6853), adam=(7.5296, 10.2938)),
    ],
    "recsys-examples at 342da562": [
        *_unpooled(2**24, 2**20, None, sgd=(0.353, 0.596), adam=(0.355, 0.923)),
        *_unpooled(2**28, 2**20, 0.0, sgd=(7.961, 4.817), adam=(7.963, 13.697)),
    ],
    "recsys-examples at 8d2ff3e7": _unpooled(3 * 2**23, 2**16, None, sgd=(0.06, 0.15), adam=(0.09, 0.17)),
    "recsys-examples at 43465aea": [
        *_unpooled(1_677_721, 104_857, None, sgd=(0.345, 0.614), adam=(0.345, 1.005), tables=10),
        *_unpooled(26_843_545, 104_857, 0.8, sgd=(3.99, 0.789), adam=(3.99, 11.0), tables=10),
        *_unpooled(26_843_545, 104_857, 0.0, sgd=(7.93, 5.63), adam=(7.93, 16.1), tables=10),
    ],
    "HolisticTraceAnalysis": [
        _traced("a100-80gb", 6, 400_903, 64, 65_536, 34_741, (0.09, 0.22)),
        _traced("a100-40gb", 1, 1000, 96, 8192, 61_732, (0.031, 0.255), weighted=True),
        _traced("a100-40gb", 122, 90_837, 72, 8192, 15_806_588, (2.536, 9.674)),
    ],
}

# From meta-pytorch/torchrec, pull request 2365, at widths of 4, 8, 16 and so on. Its GPU is not named, so
# only the ratios count. The tables are taken to have the rows and the bags of that page's other large runs.
_SWEPT_MS = (0.121, 0.134, 0.161, 0.174, 0.310, 0.648, 1.45, 3.34, 7.02)
WIDTH_SWEEP = [
    Timed("h100", 2, 100_000, 4 << doublings, 10 * 2**17, "sgd", ms, None, bags=2**17)
    for doublings, ms in enumerate(_SWEPT_MS)
]
