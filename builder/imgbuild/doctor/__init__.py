"""`doctor`: what will go wrong with an image on a cluster, found by reading it. Nothing in it is run."""
