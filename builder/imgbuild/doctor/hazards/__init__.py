"""What a job hides, cannot find or cannot write. Each module has one `Hazard`: a rule, its repair and its check."""

from imgbuild.doctor.hazards import closed, hidden, settings, unwritable

# In the order of their repairs, each of which sees the earlier ones.
HAZARDS = (hidden.HAZARD, settings.HAZARD, unwritable.HAZARD, closed.HAZARD)
