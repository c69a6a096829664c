import pytest
from hypothesis import settings

pytest_plugins = [
    f"testbed.{name}"
    for name in (
        "machine",
        "services",
        "registries",
        "login_node",
        "bases",
        "slurm",
        "htcondor",
        "traps",
        "vendors",
        "catalog",
        "indexes",
        "projects",
        "site_mpi",
    )
]

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")

# Files that need the same slow images, which each worker would have to build.
SHARE_A_WORKER = {
    **dict.fromkeys(
        ("test_launchers", "test_mpi_sites", "test_mpich_glvnd", "test_install", "test_vendor_jobs"), "test_job"
    ),
    **dict.fromkeys(("test_host_mpi", "test_network", "test_module"), "test_job"),
    **dict.fromkeys(("test_doctor", "test_routes", "test_cluster_blocks", "test_verify"), "test_baking"),
    **dict.fromkeys(("test_examples", "test_own_locks", "test_python", "test_small_changes"), "test_projects"),
    "test_one_launch": "test_pool",
}


@pytest.hookimpl(tryfirst=True)  # Before xdist and -m read the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "machine" in item.fixturenames:
            item.add_marker(pytest.mark.testbed)
        item.add_marker(pytest.mark.xdist_group(SHARE_A_WORKER.get(item.path.stem, item.path.stem)))
