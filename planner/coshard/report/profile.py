"""What `profile` prints."""

from collections.abc import Iterator

from coshard.profile.forecast import Forecast
from coshard.profile.profiler import Profile, share_that_collides
from coshard.report.blocks import Grid, Line, Passage
from coshard.workload.dynamic import SAFE_FILL
from coshard.workload.model import Workload


def profile_view(profile: Profile, workload: Workload) -> Iterator[Passage]:
    roles = profile.roles
    others = ", ".join(f"{count:,} {why}" for why, count in profile.other_lines.items())
    yield Line(f"{profile.samples:,} samples" + f" (other lines: {others})" * bool(others))
    clicks = f"{roles.label} ({profile.clicks:,} clicks)"
    yield Line(f"label: {clicks if roles.label else 'none found; name one with --label'}")
    yield Line(f"dense: {', '.join(roles.dense) or 'none'}")
    yield Line(f"ignored: {', '.join(f'{name} ({why})' for name, why in roles.ignored.items()) or 'none'}")
    rows = []
    for name, counter in profile.counters.items():
        table = workload.resolved_tables[name]
        distinct = f"{'' if counter.is_exact else '~'}{counter.distinct:,}"
        split = f", split at {roles.ids[name]!r}" if roles.ids[name] else ""
        reading = _reading(profile, workload, name) + split
        rows.append([name, distinct, f"{table.pooling_factors[0]:g}", f"{table.num_embeddings:,}", reading])
    yield Grid(["ids", ">distinct", ">a sample", ">rows", "read as"], rows)
    yield Line("--label, --ids, --dense and --ignore change these roles.")
    if any(workload.resolved_tables[name].dynamic for name in profile.counters):
        times = max(profile.times_the_log, 1)
        yield Line(
            f"The forecast is for {round(profile.samples * times):,} samples, {times:.3g} times the logs; "
            "--samples changes that. It assumes that distinct ids go on growing as a power of the samples, "
            f"as they did here, and that no table may be over {SAFE_FILL:.0%} full."
        )
    if grown := _grown(profile, workload):
        yield Line(f"These tables have grown, so load them with --grow or grow=True: {', '.join(grown)}")


def _reading(profile: Profile, workload: Workload, name: str) -> str:
    rule = workload.row_rules[name]
    counter = profile.counters[name]
    if rule.rows is None:
        return f"dynamic, forecast {Forecast.of(counter).ids(profile.times_the_log):,} ids"
    if rule.salt is None:
        return rule.reading
    return f"hashed, {share_that_collides(counter, rule.rows, rule.salt):.1%} share a row"


def _grown(profile: Profile, workload: Workload) -> list[str]:
    before = profile.earlier.workload.resolved_tables if profile.earlier else {}
    return [
        table.name
        for table in workload.tables
        if table.name in before and table.num_embeddings > before[table.name].num_embeddings
    ]
