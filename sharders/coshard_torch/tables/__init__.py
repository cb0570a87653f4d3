"""A rank's weights and optimizer state: in flat buffers, in host memory, or inside fbgemm's modules."""
