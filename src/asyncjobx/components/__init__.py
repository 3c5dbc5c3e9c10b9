"""Components: typed functions that return an `AppDef`.

The built-in ones are in `dist`, `metrics`, `serve` and `utils`, and `structured_arg` has helpers
for your own. The other modules are private.
"""
