"""Everything that the sharders execute but that needs no tensor to decide: plain data.

`routing` and `stores` depend on the plan alone. `id_layout`, `vector_layout` and `replica_layout` turn them
into the `records` that the primitives read. docs/architecture.md follows a batch through all of them.
"""
