"""What is kept on the cluster's shared file system: job folders, records, logs and outputs."""
