"""`adapt`: somebody else's image, with one more layer and a new config. A build's own scripts fill that layer."""
