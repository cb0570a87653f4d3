"""A model, and an unsharded twin of it whose tables' optimizers are written out from their formulas."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

# Table a has too many rows to show as views when it is dealt row by row. The last rows of b and c are the
# first that do not fit in a byte, and in an int16.
FIRST_SHAPES = {"a": (600, 16), "b": (2**8 + 1, 8), "c": (2**15 + 1, 4)}
GROWN_SHAPES = FIRST_SHAPES | {"a": (650, 16), "new": (30, 8)}
SAMPLES = 12
LR = 0.05
EPS = 1e-3
BETAS = (0.9, 0.999)


class Net(nn.Module):
    """A row's first values do not depend on the shapes, and a new table does not widen the dense layer."""

    def __init__(self, shapes):
        super().__init__()
        configs = [EmbeddingBagConfig(*shape, name, feature_names=[name]) for name, shape in shapes.items()]
        self.sparse = EmbeddingBagCollection(configs)
        torch.manual_seed(0)
        self.top = nn.Linear(28, 2)
        for table in self.sparse.embedding_bags.values():
            positions = torch.arange(table.weight.numel()).view_as(table.weight)
            table.weight.data.copy_((positions % 101 - 50) / 200)

    def forward(self, features):
        output = self.sparse(features)
        with_new = output["b"] + output["new"] if "new" in features.keys() else output["b"]  # noqa: SIM118
        return self.top(torch.cat([output["a"], with_new, output["c"]], dim=1)).sin().mean()


def draw_ids(shapes, generator):
    """`[sample, 2]` for each table. They are few, so rows are read again, and they include both ends."""
    found = {}
    for name, (rows, _) in shapes.items():
        pool = torch.linspace(0, rows - 1, 15).round().long()
        found[name] = pool[torch.randint(len(pool), (SAMPLES, 2), generator=generator)]
    return found


def features_of(ids, samples=slice(None)):
    bags = torch.cat([each[samples] for each in ids.values()])
    return KeyedJaggedTensor(list(ids), bags.flatten(), lengths=torch.full((len(bags),), 2))


class Table:
    """A row-wise accumulator is kept for every value, and is alike across each tile's columns."""

    def __init__(self, weight):
        self.weight = weight
        self.momenta = torch.zeros_like(weight)
        self.squares = torch.zeros_like(weight)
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
        self.tables = {name: Table(each.weight) for name, each in self.net.sparse.embedding_bags.items()}
        self.dense = torch.optim.Adam(self.net.top.parameters(), lr=LR, eps=EPS)
        self.loader = torch.Generator().manual_seed(0)
        self.frozen = set()
        self.lr = LR

    def train(self, before_update=lambda: None):
        ids = draw_ids(self.shapes, self.loader)
        self.net.zero_grad()
        self.net(features_of(ids)).backward()
        before_update()
        self._update(ids)
        self.dense.step()

    def train_tables_twice(self):
        ids = draw_ids(self.shapes, self.loader)
        self.net.zero_grad()
        self.net.sparse(features_of(ids)).values().sin().mean().backward()
        self._update(ids)
        self._update(ids)

    def scale_rates(self, factor):
        self.lr *= factor
        self.dense.param_groups[0]["lr"] *= factor

    def cut(self, layouts):
        """Column splits are the one decision that changes the arithmetic, of row-wise optimizers alone."""
        for name, table in self.tables.items():
            table.tiles = layouts[name].tiles(self.shapes[name])
            if "rowwise" in self.optimizer:
                table.squares = table.mean_by_tile(table.squares)

    @torch.no_grad()
    def grow(self):
        self.shapes = GROWN_SHAPES
        self.net.sparse = Net(self.shapes).sparse
        for name, each in self.net.sparse.embedding_bags.items():
            old = self.tables.get(name)
            new = self.tables[name] = Table(each.weight)
            if old:
                new.steps = old.steps
                for kind in ("weight", "momenta", "squares"):
                    getattr(new, kind)[: len(old.weight)] = getattr(old, kind)

    def _update(self, ids):
        for name, table in self.tables.items():
            if name not in self.frozen:
                table.step(self.optimizer, self.lr, table.weight.grad, ids[name])
