"""Images as the OCI defines them: names, platforms, registries, archives, and the layer merge."""
