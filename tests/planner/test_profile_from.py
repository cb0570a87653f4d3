"""`profile --from` keeps every id's row, and `diff` tells when a new profile has not."""

import pytest

from coshard import Workload
from tests.support.commands import coshard
from tests.support.logs import click_columns, write_csv

FIXED = ["--batch-size", 48, "--rows-per-id", 1]


@pytest.fixture
def old(tmp_path):
    log = write_csv(tmp_path / "monday.csv", click_columns(600))
    assert coshard("profile", log, *FIXED, "-o", tmp_path / "old.json").returncode == 0
    return tmp_path / "old.json"


def profile_again(old, columns, *flags):
    log = write_csv(old.with_name("tuesday.csv"), columns)
    return coshard("profile", log, "-o", old.with_name("new.json"), *flags)


def new_from(old, columns, *flags):
    done = profile_again(old, columns, "--from", old, *flags)
    assert done.returncode == 0, done.stderr
    return Workload.load(old.with_name("new.json"))


def test_rules_order_and_settings_stay_and_the_traffic_is_new(old):
    before = Workload.load(old).replace(optimizer="adam", dense_ms=3)
    before.save(old)
    columns = dict(reversed(click_columns(3000).items()))
    columns["tags"] = [[*tags, "more"] for tags in columns["tags"]]
    after = new_from(old, {name.upper(): values for name, values in columns.items()})
    assert list(after.row_rules.items()) == list(before.row_rules.items())
    assert (after.batch_size, after.optimizer, after.dense_ms) == (48, "adam", 3)
    assert [table.shape for table in after.tables] == [table.shape for table in before.tables]
    assert after.tables[2].pooling_factors[0] == pytest.approx(
        before.tables[2].pooling_factors[0] + 1, abs=0.2
    )


@pytest.mark.parametrize(("item", "rows"), [(3, 40), (10_000, 10_001)])
def test_a_table_of_row_numbers_grows_and_never_shrinks_or_turns_to_hashing(old, item, rows):
    columns = click_columns(200)
    rule = new_from(old, columns | {"item_id": [item] * 200}).row_rules["item_id"]
    assert (rule.rows, rule.salt) == (rows, None)


def test_only_a_flag_adds_or_drops_a_column(old):
    columns = click_columns(600) | {"shop": [f"s{number % 7}" for number in range(600)]}
    assert list(new_from(old, columns).row_rules) == ["user", "item_id", "tags"]
    assert list(new_from(old, columns, "--ids", "shop").row_rules) == ["user", "item_id", "tags", "shop"]
    del columns["tags"]
    assert "to drop it, pass --ignore tags" in profile_again(old, columns, "--from", old).stderr
    assert list(new_from(old, columns, "--ignore", "tags").row_rules) == ["user", "item_id"]


def test_what_cannot_keep_its_rows_is_refused(old):
    columns = click_columns(200) | {"item_id": ["sku-1", "sku-2"] * 100}
    assert "'item_id' has ids that are no row numbers" in profile_again(old, columns, "--from", old).stderr
    Workload.load(old).replace(data=None).save(old)
    assert "does not say how ids become rows" in profile_again(old, columns, "--from", old).stderr


@pytest.mark.parametrize("continues", [False, True])
def test_diff_fails_on_a_rehashed_table_whatever_the_limits(old, continues):
    profile_again(old, click_columns(3000), *(["--from", old] if continues else FIXED))
    plans = [old.with_name(f"plan-{name}") for name in ("old.json", "new.json")]
    for plan in plans:
        coshard("plan", old.with_name(plan.name.removeprefix("plan-")), "--topology", "h100", "-o", plan)
    done = coshard("diff", *plans, "--max-slowdown", 1000, "--max-moved", "1 TiB")
    assert (done.returncode, "rehashed" in done.stdout) == (0 if continues else 1, not continues)
