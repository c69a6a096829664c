"""`adapt`: repairs any image with one more layer, written by the scripts that a build uses."""
