"""The engine as TorchRec's `ModuleSharder`s and `ShardedModule`s."""
