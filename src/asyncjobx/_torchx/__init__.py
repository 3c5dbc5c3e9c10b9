"""What the core has only for those who come from TorchX.

Each module sits in the layer that uses it; `pyproject.toml` says which.
"""
