"""Integrates one circular orbit, and prints how far its radius has drifted."""

import os
import sys
from math import tau

from tqdm import trange

steps = int(os.environ["ORBIT_STEPS"])
position, velocity, step = 1 + 0j, 1j, tau / steps
for _ in trange(steps):
    velocity -= step * position / abs(position) ** 3
    position += step * velocity
print(f"Python {sys.version_info.major}.{sys.version_info.minor}: radius {abs(position):.2f} after {steps} steps")
