"""From a plan to a checked, tagged, pushed and converted image."""
