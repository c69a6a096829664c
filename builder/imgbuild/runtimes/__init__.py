"""What runs containers: finding and starting Docker, enroot, Apptainer or SingularityCE, and our own namespace."""


class Unavailable(Exception):
    """A runtime or engine cannot be used on this machine. The message says why."""
