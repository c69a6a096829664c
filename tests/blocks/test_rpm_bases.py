"""`packages`, `lock` and `size` with a real dnf and a real zypper. Debian without apt stands in for their bases."""

import io
import json
import tarfile
from pathlib import Path

import pytest

from testbed.bases import derive, publish
from testbed.machine import imgbuild, imgbuild_json
from testbed.projects import IMAGE, build, inside, recipe
from testbed.runtimes import docker_run
from testbed.services import serving

pytestmark = [pytest.mark.usefixtures("work"), pytest.mark.heavy]
MAKE_REPOSITORY = r"""
for version; do for name in solver kernels; do
    cat >spec <<END
Name: $name
Version: $version
Release: 1
Summary: A stand-in
License: MIT
BuildArch: noarch
AutoReqProv: no
$([ $name = kernels ] || echo Requires: kernels)
%description
%install
mkdir -p %{buildroot}/opt/$name && echo $version >%{buildroot}/opt/$name/version
head -c 3000000 /dev/urandom >%{buildroot}/opt/$name/data
%files
/opt/$name
END
    rpmbuild -bb --quiet --define '_rpmdir /repository' spec >&2
done; done
createrepo_c --quiet /repository >&2 && tar -C /repository -cf - .
"""
# Each manager's directory of repositories, and the database that its distributions have.
MANAGERS = {"dnf": ("/etc/yum.repos.d", "sqlite"), "zypper": ("/etc/zypp/repos.d", "ndb")}


@pytest.fixture(scope="module")
def tools(debian):
    install = "apt-get update && apt-get install -y --no-install-recommends createrepo-c dnf rpm zypper"
    return derive("rpm-tools", f"FROM {debian}\nRUN {install}\n")


def repository(tools, *versions):
    archive = docker_run(tools, "sh", "-ec", MAKE_REPOSITORY, "sh", *versions, text=False).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name[1:]: tar.extractfile(member).read() for member in tar if member.isreg()}


@pytest.mark.parametrize("manager", MANAGERS)
def test_packages_are_installed_locked_and_measured(tools, registry, manager):
    (directory, database), [other] = MANAGERS[manager], set(MANAGERS) - {manager}
    with serving(served := repository(tools, "1")) as server:
        files = {
            "macros": f"%_dbpath /usr/lib/sysimage/rpm\n%_db_backend {database}\n",
            "own.repo": f"[own]\nname=own\nbaseurl=http://{server.address}/\ngpgcheck=0\nautorefresh=1\n",
        }
        setup = f"rm -rf /usr/bin/apt-get /usr/bin/{other}* /usr/bin/yum /var/lib/dpkg /var/lib/rpm && rpm --initdb"
        lines = f"FROM {tools}\nCOPY macros /etc/rpm/\nCOPY own.repo {directory}/\nRUN {setup}\n"
        publish(base := derive(manager, lines, files), registry)
        recipe(base, f"packages: {{apt: [never], {manager}: [solver]}}")
        [entry] = imgbuild_json("lock", "--engine", "builtin")
        assert [found["pins"] for found in entry["packages"]] == [["kernels-1-1.noarch", "solver-1-1.noarch"]]

        served |= repository(tools, "1", "2")
        assert "warning" not in build("--locked", "--no-cache").stderr
        assert inside("cat", "/opt/solver/version", "/opt/kernels/version").split() == ["1", "1"]
        assert '"solver"' in json.dumps(imgbuild_json("size", IMAGE)["packages"][:2])
        Path("imgbuild.lock").unlink()
        build("--no-cache")
        assert inside("cat", "/opt/solver/version", "/opt/kernels/version").split() == ["2", "2"]

        recipe(base, f"packages: {{{manager}: [solver]}}", "use: openmpi")
        before = len(server.seen)
        said = imgbuild("build", "--engine", "builtin", "--no-cache", status=2).stderr
        assert "imgbuild.yaml:5:5: the block openmpi needs a base with apt" in said and len(server.seen) == before
