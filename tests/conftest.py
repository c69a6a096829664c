from hypothesis import settings

pytest_plugins = ["testbed.machine", "testbed.services", "testbed.bases", "testbed.slurm", "testbed.traps"]

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")
