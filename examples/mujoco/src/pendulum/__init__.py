"""pendulum FILE: lets a pendulum swing, and saves a picture of it."""

import sys

import mujoco
from PIL import Image

SECONDS = 0.25
MODEL = """
<mujoco>
  <worldbody>
    <light pos="0 -2 3" dir="0 1 -1"/>
    <camera name="front" pos="0 -2 0.8" xyaxes="1 0 0 0 0 1"/>
    <body pos="0 0 1">
      <joint type="hinge" axis="0 1 0"/>
      <geom type="capsule" fromto="0 0 0 0.6 0 0" size="0.02"/>
      <geom type="sphere" pos="0.6 0 0" size="0.12" rgba="1 0 0 1"/>
    </body>
  </worldbody>
</mujoco>
"""


def main():
    model = mujoco.MjModel.from_xml_string(MODEL)
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, nstep=round(SECONDS / model.opt.timestep))
    with mujoco.Renderer(model, 240, 320) as renderer:
        renderer.update_scene(data, "front")
        Image.fromarray(renderer.render()).save(sys.argv[1])
    print(f"after {data.time:.2f} s the angle is {data.qpos[0]:.2f} rad")
