import numpy

EDIT = 0
print("solved", EDIT, numpy.linalg.solve(numpy.eye(3), numpy.ones(3)))
