"""Limits on input, all far above real use. Input past one is refused before it is worked on."""

MIB = 1 << 20

TEXT_FILE_BYTES = 16 * MIB
TABLE_BYTES = 512 * MIB
ENTRIES = 1_000_000
COLUMNS = 512
BLOB_BYTES = 2048 * MIB
INDEX_BYTES = 64 * MIB
BLOCK_MEMBERS = 4096
SHARED_BLOCK_BYTES = 64 * MIB
EXPRESSION_CHARS = 1024
EXPRESSION_DEPTH = 32
CALL_ARGUMENTS = 64
TENSOR_RANK = 8
LAUNCH_ITEMS = 256
OP_KERNELS = 32
PARAMETER_BYTES = 32764
STRUCT_DEPTH = 8
CELLS = 100_000_000
LISTED_VALUES = 2_000_000
GUARD_TESTS = 5_000_000
REQUIREMENT_NAMES = 256
EXCLUSIONS = 1024
SOLVER_STEPS = 2_000_000  # For one question about guards. Past it, the answer is "not proved".
TREE_FILE_BYTES = 64 * MIB  # For a file of a foreign tree whose size no list gives.
REGISTRY_JSON_BYTES = 16 * MIB  # For one answer of an OCI registry.
REGISTRY_TAG_PAGES = 10_000
USAGE_LINE_BYTES = 2 * MIB
BUNDLE_PARTS = 9999  # A part's number has four digits.
