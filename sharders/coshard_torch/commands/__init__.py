"""The DLRM, the data and the loops behind `coshard_torch.train` and `coshard_torch.verify`."""
