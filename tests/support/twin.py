"""A model, and an unsharded twin of it whose tables' optimizers are written out from their formulas."""

from collections import Counter

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor

from coshard import Dynamic
from coshard_torch import DynamicEmbeddingBagCollection
from tests.support.id_dict import bucket_of, draw_raw_ids, held_in

# Table a has too many rows to show as views when it is dealt row by row. The last rows of b and c are the
# first that do not fit in a byte, and in an int16. Table d is dynamic: its ids expire, and are evicted.
FIRST_SHAPES = {"a": (600, 16), "b": (2**8 + 1, 8), "c": (2**15 + 1, 4), "d": (128, 8)}
GROWN_SHAPES = FIRST_SHAPES | {"a": (650, 16), "d": (256, 8), "new": (30, 8)}
POLICY = Dynamic("lfu", ttl_steps=9, admit_probability=0.9)
RAW_IDS = 2000
SAMPLES = 12
LR = 0.05
EPS = 1e-3
# Of both Adagrads. New stores start with it, so whatever adds into them must clear them first.
FIRST_ACCUMULATOR = 1e-4
BETAS = (0.9, 0.999)


class Net(nn.Module):
    """A row's first values do not depend on the shapes, and a new table does not widen the dense layer."""

    def __init__(self, shapes):
        super().__init__()
        configs = [
            EmbeddingBagConfig(
                *shape, name, feature_names=[name], weight_init_min=-0.25, weight_init_max=0.25
            )
            for name, shape in shapes.items()
        ]
        self.sparse = DynamicEmbeddingBagCollection(configs, {"d": POLICY})
        self.sparse.is_reference = True
        torch.manual_seed(0)
        self.top = nn.Linear(28, 2)
        for table in self.sparse.embedding_bags.values():
            positions = torch.arange(table.weight.numel()).view_as(table.weight)
            table.weight.data.copy_((positions % 101 - 50) / 200)

    def forward(self, features):
        output = self.sparse(features)
        with_new = output["b"] + output["new"] if "new" in features.keys() else output["b"]  # noqa: SIM118
        return self.top(torch.cat([output["a"], with_new + output["d"], output["c"]], dim=1)).sin().mean()


def draw_ids(shapes, generator):
    """`[sample, 2]` for each table. They are few, so rows are read again, and they include both ends."""
    found = {}
    for name, (rows, _) in shapes.items():
        pool = torch.linspace(0, rows - 1, 15).round().long()
        found[name] = pool[torch.randint(len(pool), (SAMPLES, 2), generator=generator)]
    return found | {"d": draw_raw_ids(2 * SAMPLES, RAW_IDS, generator).view(SAMPLES, 2)}


def features_of(ids, samples=slice(None)):
    bags = torch.cat([each[samples] for each in ids.values()])
    return KeyedJaggedTensor(list(ids), bags.flatten(), lengths=torch.full((len(bags),), 2))


class Table:
    """A row-wise accumulator is kept for every value, and is alike across each tile's columns."""

    def __init__(self, weight, optimizer):
        self.weight = weight
        self.momenta = torch.zeros_like(weight)
        self.first_squares = FIRST_ACCUMULATOR if "adagrad" in optimizer else 0
        self.squares = torch.full_like(weight, self.first_squares)
        self.steps = 0
        self.tiles = []

    def mean_by_tile(self, values):
        means = torch.empty_like(values)
        for tile in self.tiles:
            columns = slice(tile.columns.start, tile.columns.stop)
            for run in tile.rows:
                rows = slice(run.start, run.stop, run.step)
                means[rows, columns] = values[rows, columns].mean(dim=1, keepdim=True)
        return means

    @torch.no_grad()
    def step(self, optimizer, lr, gradient, ids):
        self.steps += 1
        rows = ids.unique()
        squares = self.mean_by_tile(gradient**2) if "rowwise" in optimizer else gradient**2
        change = gradient[rows]
        if "adagrad" in optimizer:
            self.squares += squares
            change = change / (self.squares[rows].sqrt() + EPS)
        elif "adam" in optimizer:
            self.momenta[rows] = self.momenta[rows].lerp(change, 1 - BETAS[0])
            self.squares[rows] = self.squares[rows].lerp(squares[rows], 1 - BETAS[1])
            spread = (self.squares[rows] / (1 - BETAS[1] ** self.steps)).sqrt()
            change = self.momenta[rows] / (1 - BETAS[0] ** self.steps) / (spread + EPS)
        self.weight[rows] -= lr * change


class Twin:
    """It is never sharded, saved or loaded."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.shapes = FIRST_SHAPES
        self.net = Net(self.shapes)
        self.tables = {
            name: Table(each.weight, optimizer) for name, each in self.net.sparse.embedding_bags.items()
        }
        self.dense = torch.optim.Adam(self.net.top.parameters(), lr=LR, eps=EPS)
        self.loader = torch.Generator().manual_seed(0)
        self.frozen = set()
        self.lr = LR

    def train(self, before_update=lambda: None):
        ids = draw_ids(self.shapes, self.loader)
        self._backward(lambda: self.net(features_of(ids)))
        before_update()
        self._update(ids)
        self.dense.step()

    def accumulate(self, passes, most_norm=None, order=2):
        """One step on the summed losses of several batches. Gives the norm, if it clips by that."""
        batches = [draw_ids(self.shapes, self.loader) for _ in range(passes)]
        self._backward_without_tick(lambda: sum(self.net(features_of(ids)) for ids in batches))
        trained = [table.weight for name, table in self.tables.items() if name not in self.frozen]
        norm = most_norm and clip_grad_norm_([*trained, *self.net.top.parameters()], most_norm, order)
        self._update({name: torch.cat([ids[name] for ids in batches]) for name in self.shapes})
        self._tick()
        self.dense.step()
        return norm

    def skip_step(self):
        """New ids get their rows at the lookup, so they have them all the same."""
        self._backward_without_tick(lambda: self.net(features_of(draw_ids(self.shapes, self.loader))))

    def train_tables_twice(self, update):
        ids = draw_ids(self.shapes, self.loader)
        factor = 2 if update == "step" else 1
        self._backward(lambda: factor * self.net.sparse(features_of(ids)).values().sin().mean())
        self._update(ids)
        if update == "backward":
            self._update(ids)
            self._tick()

    def held(self):
        """By raw id, its row of the dynamic table."""
        return held_in(self.net.state_dict(), "sparse.embedding_bags.d.")

    def contents(self):
        """By table, ids and their vectors. Of the dynamic table's, the last was never seen."""
        held = self.held()
        ids = {name: torch.arange(rows) for name, (rows, _) in self.shapes.items()}
        vectors = {name: table.weight.detach() for name, table in self.tables.items()}
        ids["d"] = torch.tensor([*held, 12345])
        vectors["d"] = nn.functional.pad(vectors["d"][list(held.values())], (0, 0, 0, 1))
        return ids, vectors

    def scale_rates(self, factor):
        self.lr *= factor
        self.dense.param_groups[0]["lr"] *= factor

    def cut(self, plan):
        """Column splits are the one decision that changes the arithmetic, of row-wise optimizers alone."""
        shapes = {table.name: table.shape for table in plan.workload.tables}
        for name, table in self.tables.items():
            table.tiles = plan.layouts[name].tiles(shapes[name])
            if "rowwise" in self.optimizer:
                table.squares = table.mean_by_tile(table.squares)

    @torch.no_grad()
    def grow(self):
        self.shapes = GROWN_SHAPES
        held = self.held()
        old_map = self.net.sparse.embedding_bags["d"].id_map.state_dict()
        self.net.sparse = Net(self.shapes).sparse
        for name, each in self.net.sparse.embedding_bags.items():
            old = self.tables.get(name)
            new = self.tables[name] = Table(each.weight, self.optimizer)
            if old:
                sources, targets = _rehashed(held) if name == "d" else [slice(len(old.weight))] * 2
                new.steps = old.steps
                for kind in ("weight", "momenta", "squares"):
                    getattr(new, kind)[targets] = getattr(old, kind)[sources]
        sources, targets = _rehashed(held)
        for kind, values in self.net.sparse.embedding_bags["d"].id_map.state_dict().items():
            if kind == "clock":
                values.copy_(old_map[kind])
            else:
                values[targets] = old_map[kind][sources]

    def _backward(self, loss):
        """A row that has changed hands starts with fresh optimizer state."""
        dynamic = self.tables["d"]
        dynamic.weight.requires_grad_("d" not in self.frozen)
        before = self.held()
        self.net.zero_grad()
        loss().backward()
        renewed = [row for raw_id, row in self.held().items() if before.get(raw_id) != row]
        dynamic.momenta[renewed] = 0
        dynamic.squares[renewed] = dynamic.first_squares

    def _backward_without_tick(self, loss):
        clock = self.net.state_dict()["sparse.embedding_bags.d.id_map.clock"]
        before = clock.clone()
        self._backward(loss)
        clock.copy_(before)

    def _tick(self):
        if "d" not in self.frozen:
            self.net.sparse.embedding_bags["d"].tick()

    def _update(self, ids):
        held = self.held()
        rows = ids | {"d": torch.tensor([held[each] for each in ids["d"].flatten().tolist() if each in held])}
        for name, table in self.tables.items():
            if name not in self.frozen:
                table.step(self.optimizer, self.lr, table.weight.grad, rows[name].long())


def _rehashed(held):
    """The old and the new rows of the grown dynamic table's ids, which keep their order in each bucket."""
    filled = Counter()
    targets = []
    for raw_id in held:
        bucket = bucket_of(raw_id, GROWN_SHAPES["d"][0])
        targets.append(64 * bucket + filled[bucket])
        filled[bucket] += 1
    return list(held.values()), targets
