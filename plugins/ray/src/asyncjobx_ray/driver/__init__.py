"""The program that runs an app on the cluster. It is uploaded with each job.

The cluster has only Ray and the standard library of Python 3.10, and this package has another name
there, so its imports are relative.
"""
