"""The programs that build images, behind one small protocol, and the bases that they start from."""
