"""How a route fails."""


class RouteFailed(Exception):
    """The route exists, but the command did not run."""
