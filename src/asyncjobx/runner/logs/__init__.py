"""From the bytes that schedulers yield to lines that arrive once."""
