"""From a checkpoint to the files that a server loads."""
