"""Chooses an option and its ranks for every table, and proves how good the choice is.

The search knows nothing of tables: it packs pieces of load on ranks, so that a `Clock` reads least.
Its effort is bounded by counted work, never by time, so a problem always gets the same answer.
"""
