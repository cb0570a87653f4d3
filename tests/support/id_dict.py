"""The rule of dynamic tables, written out for a dict. It knows no rows, ranks or layouts."""

from collections import Counter

import torch

EDGE_IDS = [0, -1, 1, -(2**63), 2**63 - 1]


def mixed(value):
    value %= 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        value = (value ^ value >> shift) * factor % 2**64
    return value


def code_of(raw_id):
    """As an unsigned number, in the order of the signed one."""
    return mixed(raw_id) ^ 2**63


def bucket_of(raw_id, capacity):
    return (code_of(raw_id) >> 32) * (capacity // 64) >> 32


def draw_raw_ids(count, vocabulary, generator):
    """Some are frequent, most are rare, and they include the ends of int64."""
    ranks = (torch.rand(count, generator=generator) ** 3 * vocabulary).long().tolist()
    ids = [EDGE_IDS[rank] if rank < len(EDGE_IDS) else mixed(rank) - 2**63 for rank in ranks]
    return torch.tensor(ids, dtype=torch.int64)


class IdDict:
    """`stamps` has the ids that are held."""

    def __init__(self, capacity, policy, clock=0):
        self.capacity = capacity
        self.policy = policy
        self.clock = clock
        self.stamps = {}
        self.counts = Counter()
        self.insertions = 0
        self.evictions = 0

    def look_up(self, ids):
        """In training."""
        now = self.clock + 1
        for each in set(ids) & set(self.stamps):
            self.counts[each] += self.stamps[each] < now
            self.stamps[each] = now
        buckets = {}
        for each in self.stamps:
            buckets.setdefault(bucket_of(each, self.capacity), set()).add(each)
        for each in sorted(filter(self._is_admitted, set(ids) - set(self.stamps)), key=code_of):
            bucket = buckets.setdefault(bucket_of(each, self.capacity), set())
            if len(bucket) == 64:
                worst = min(bucket, key=self._score)
                if self.stamps[worst] == now:
                    continue
                bucket.remove(worst)
                del self.stamps[worst]
                self.evictions += 1
            bucket.add(each)
            self.stamps[each] = now
            self.counts[each] = 1
            self.insertions += 1

    def update(self):
        self.clock += 1
        if (self.clock + 1) % 1024 == 0:
            self.counts = Counter({each: count // 2 for each, count in self.counts.items()})
        oldest = self.clock + 1 - (self.policy.ttl_steps or self.clock)
        self.stamps = {each: stamp for each, stamp in self.stamps.items() if stamp >= oldest}

    def _score(self, raw_id):
        return self.counts[raw_id] * (self.policy.eviction == "lfu"), self.stamps[raw_id], raw_id

    def _is_admitted(self, raw_id):
        salt = mixed(mixed(self.policy.seed) + self.clock + 1)
        return mixed(mixed(raw_id) ^ salt) % 2**32 < round(self.policy.admit_probability * 2**32)


def held_in(state, prefix):
    """By id, its row. `state` has whole tensors, and `prefix` is a table's."""
    is_held = state[f"{prefix}id_map.stamps"] > state[f"{prefix}id_map.clock"][1]
    rows = is_held.nonzero()[:, 0]
    found = dict(zip(state[f"{prefix}id_map.ids"][rows].tolist(), rows.tolist(), strict=True))
    assert len(found) == len(rows)
    return found


def stamps_in(state, prefix):
    return {each: int(state[f"{prefix}id_map.stamps"][row]) for each, row in held_in(state, prefix).items()}
