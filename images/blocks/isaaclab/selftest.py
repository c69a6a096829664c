#!/opt/conda/bin/python
"""isaaclab-selftest [DEVICE]: drops a cube for one simulated second, on the CPU or on a device such as cuda:0."""

import sys

import isaaclab.sim as sim_utils
from isaaclab.assets import RigidObjectCfg
from isaaclab.scene import InteractiveScene, InteractiveSceneCfg
from isaaclab.utils import configclass
from isaaclab_newton.physics import MJWarpSolverCfg, NewtonCfg

HEIGHT, STEPS, GRAVITY = 10.0, 100, 9.81


@configclass
class Scene(InteractiveSceneCfg):
    cube = RigidObjectCfg(
        prim_path="{ENV_REGEX_NS}/Cube",
        spawn=sim_utils.CuboidCfg(
            size=(0.2, 0.2, 0.2),
            rigid_props=sim_utils.UsdPhysicsRigidBodyCfg(),
            mass_props=sim_utils.MassCfg(mass=1.0),
            collision_props=sim_utils.UsdPhysicsCollisionCfg(),
        ),
        init_state=RigidObjectCfg.InitialStateCfg(pos=(0.0, 0.0, HEIGHT)),
    )


device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
physics = NewtonCfg(solver_cfg=MJWarpSolverCfg())
simulation = sim_utils.SimulationContext(sim_utils.SimulationCfg(dt=1 / STEPS, device=device, physics=physics))
scene = InteractiveScene(Scene(num_envs=1, env_spacing=1.0))
simulation.reset()
for _ in range(STEPS):
    simulation.step(render=False)
    scene.update(1 / STEPS)
height = float(scene["cube"].data.root_pos_w.torch[0, 2])
if abs(height - (HEIGHT - GRAVITY / 2)) > 0.1:
    sys.exit(f"isaaclab-selftest: after one second, the cube is at {height:.3f} m")
print(f"on {device}, the cube fell from {HEIGHT:.0f} m to {height:.3f} m in one second")
