"""The largest inputs that Coshard takes. Past one of these, it refuses at once."""

MAX_TABLES = 100_000
MAX_FEATURES_PER_TABLE = 10_000
MAX_ROWS = 10**13
# A bucket's number times 2 ** 32 must fit in an int64.
MAX_DYNAMIC_ROWS = 2**37
# A dynamic table stamps its rows with an int32.
MAX_STEPS = 2**31 - 2
MAX_WIDTH = 65_536
MAX_BATCH_SIZE = 10**9
MAX_MICRO_BATCHES = 65_536
MAX_POOLING_FACTOR = 10**6
MAX_DEVICES_PER_HOST = 8
MAX_RANKS = 8_192
MAX_MESH_AXES = 8
MAX_REGIONS = 16_384
# Blocks of one row form a single stepped range, so they do not count against this.
MAX_BLOCKS_PER_SHARD = 65_536

MAX_FILE_BYTES = 64 * 1024**2
MAX_LINE_BYTES = 4 * 1024**2
# Of delimited text, in which a quoted cell may hold line breaks.
MAX_LINES_IN_A_ROW = 1000
MAX_NESTING = 32
# Counted after aliases are expanded, which is what stops a small file from becoming a huge one.
MAX_YAML_VALUES = 2_000_000
