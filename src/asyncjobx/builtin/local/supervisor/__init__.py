"""The detached process that runs local apps.

It runs under `python -I -S`, and a submit waits for it to start. So it imports only `records`,
`asyncjobx.gang` and the quick parts of the standard library: no asyncio, dataclasses or typing.
"""
