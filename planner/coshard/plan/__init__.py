"""A plan as a value: its layouts, what they are estimated to cost, and whether they may be run."""
