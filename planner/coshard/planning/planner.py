"""From a draft to a plan, or to an error that says what would help."""

from coshard.plan.model import Plan
from coshard.planning.attempt import attempt
from coshard.planning.shortfall import no_plan_error
from coshard.search.solve import Progress, quiet


def search(blank: Plan, progress: Progress = quiet) -> Plan:
    """Fills in a draft's layouts, or raises `NoPlanError`."""
    found = attempt(blank, progress)
    if not found.fits:
        progress("no plan fits; trying remedies")
        raise no_plan_error(found)
    return found.plan
