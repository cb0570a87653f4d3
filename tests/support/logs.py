"""Small click logs whose label can be learned from the item."""

import csv

import numpy as np


def click_columns(rows):
    rng = np.random.default_rng(0)
    items = (rng.zipf(1.3, rows) % 40).tolist()
    return {
        "timestamp": [f"2026-05-01 10:{number % 60:02}:00" for number in range(rows)],
        "click": [int(rng.random() < (0.9 if item % 2 else 0.1)) for item in items],
        "user": [None if rng.random() < 0.1 else f"ü{rng.zipf(1.2) % 500}" for _ in range(rows)],
        "item_id": items,
        "tags": [[f"t{tag}" for tag in rng.integers(0, 30, rng.integers(0, 4))] for _ in range(rows)],
        "price": rng.uniform(1, 50, rows).round(2).tolist(),
    }


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        for row in zip(*columns.values(), strict=True):
            writer.writerow("|".join(cell) if isinstance(cell, list) else cell for cell in row)
    return path


def plain_hash(text):
    """Version 1 of the hash, from its definition."""

    def scramble(value):
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    data = text.encode()
    value = scramble(len(data) + 0x9E3779B97F4A7C15)
    for start in range(0, len(data), 8):
        value = scramble(value ^ int.from_bytes(data[start : start + 8], "little"))
    return value
