"""Python functions as jobs: packing a call, running it in the job, and reading its outcome."""
