"""`verify`: runs an image by every route that this machine has, and compares them."""
