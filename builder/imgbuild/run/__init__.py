"""`imgbuild run`: a command in an image, under whichever runtime works for this user."""
