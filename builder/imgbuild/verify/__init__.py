"""`verify`: one image, run by every route that this machine has, and compared."""
