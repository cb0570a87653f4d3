"""Trials of a back end against the references, for the check at start-up and for the self-test."""
