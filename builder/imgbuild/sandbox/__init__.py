"""The built-in engine's sandbox: Linux namespaces, and a seccomp supervisor that lets a user act as root in them."""
