"""The Hydra launcher of asyncjobx. Hydra finds it in `hydra_plugins.asyncjobx_launcher`."""
