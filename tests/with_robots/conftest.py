import os

os.environ["MUJOCO_GL"] = "osmesa"  # before any test imports MuJoCo
