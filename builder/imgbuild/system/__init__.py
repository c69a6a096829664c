"""The operating system: processes, atomic files, the cache directory and HTTP."""
