"""`doctor`: finds what will go wrong with an image on a cluster, without running anything in it."""
