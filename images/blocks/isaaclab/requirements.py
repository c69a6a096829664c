"""Prints what the installed Isaac Lab requires, without its extras and the names in LEFT_OUT."""

import os
from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("isaaclab")):
    applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
    if applies and requirement.name not in os.environ["LEFT_OUT"].split():
        print(requirement)
