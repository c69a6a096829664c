"""The one place that starts each runtime: Docker, enroot, Apptainer, and our own namespace."""


class Unavailable(Exception):
    """A runtime or engine cannot be used on this machine. The message says why."""
