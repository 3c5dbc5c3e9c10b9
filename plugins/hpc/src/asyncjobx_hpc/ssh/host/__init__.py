"""What runs on the host: on Python 3.10, with the standard library and `asyncjobx.local` alone."""
