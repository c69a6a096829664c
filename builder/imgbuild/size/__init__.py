"""`size`: where an image's bytes are, and how two images differ. It runs nothing."""
