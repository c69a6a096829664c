from hypothesis import settings

pytest_plugins = [
    f"testbed.{name}" for name in ("machine", "services", "registries", "bases", "slurm", "traps", "vendors", "catalog")
]

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")
