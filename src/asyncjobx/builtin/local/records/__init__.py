"""What is stored about local apps. The supervisor writes it, and any process reads it.

The supervisor imports this package, so the limits in `supervisor/__init__.py` apply here too.
"""
