"""OCI images: names, platforms, manifests, archives and merged layers."""
