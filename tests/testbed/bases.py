"""Base images, none of them pulled: a bootstrapped Debian, and stand-ins made from it or from busybox."""

import shutil
from pathlib import Path

import pytest

from testbed.layouts import layout
from testbed.machine import ROOT, imgbuild, new_directory, run, write

DEBIAN = "localhost/imgbuild-bootstrap/debian:trixie-slim"
BUSYBOX = "localhost/stand-in/busybox:1"


def publish(image, registry):
    """Copy one of Docker's images to buildah, to the built-in engine and to the registry, and return its name there."""
    remote = image.replace("localhost", registry)
    archive = new_directory("base") / "image.tar"
    run("docker", "save", "--output", archive, image)
    run("buildah", "pull", "--quiet", f"docker-archive:{archive}")
    imgbuild("convert", archive, "--tag", image, "--engine", "builtin")
    run("skopeo", "copy", "--dest-tls-verify=false", f"docker-archive:{archive}", f"docker://{remote}")
    archive.unlink()
    return remote


def docker_build(directory, tag, *options):
    run("docker", "build", "--network", "host", "--tag", tag, *options, directory, env={"DOCKER_BUILDKIT": "1"})
    return tag


def derive(name, dockerfile, files=None):
    """An image made by plain Docker, such as a vendor might ship."""
    directory = new_directory("derived")
    write(directory / "Dockerfile", dockerfile)
    for path, text in (files or {}).items():
        write(directory / path, text, 0o755)
    return docker_build(directory, f"localhost/stand-in/{name}:1")


@pytest.fixture(scope="session")
def debian(dockerd):
    recipe = write(new_directory("debian") / "imgbuild.yaml", "name: empty\nbase: debian:trixie-slim\n")
    imgbuild("build", "--recipe", recipe, "--bootstrap", "--engine", "docker")
    run("buildah", "pull", "--quiet", f"docker-archive:{next((ROOT / 'cache/bases').glob('*.tar'))}")
    return DEBIAN


@pytest.fixture(scope="session")
def remote_debian(debian, registry):
    return publish(debian, registry)


@pytest.fixture(scope="session")
def busybox_root(machine):
    """Stands in for Alpine: busybox's ash, no bash, and a profile that resets PATH."""
    root = new_directory("busybox")
    root.chmod(0o755)
    for name in ("bin", "root", "tmp", "etc/profile.d", "var/tmp", "usr/bin"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "root").chmod(0o700)
    shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in set(run("busybox", "--list").stdout.split()) - {"busybox"}:
        (root / ("usr/bin" if applet == "env" else "bin") / applet).symlink_to(Path("/bin/busybox"))
    write(root / "etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")
    write(root / "etc/group", "root:x:0:\nnogroup:x:65534:\n")
    profile = (
        'export PATH=/usr/sbin:/usr/bin:/sbin:/bin\nfor f in /etc/profile.d/*.sh; do [ ! -r "$f" ] || . "$f"; done\n'
    )
    write(root / "etc/profile", profile)
    return root


@pytest.fixture(scope="session")
def remote_busybox(dockerd, busybox_root, registry):
    archive = new_directory("busybox") / "root.tar"
    run("tar", "-C", busybox_root, "-cf", archive, ".")
    path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    run("docker", "import", "--change", path, "--change", 'CMD ["/bin/sh"]', archive, BUSYBOX)
    return publish(BUSYBOX, registry)


@pytest.fixture(scope="session")
def busybox(remote_busybox):
    return BUSYBOX


@pytest.fixture(scope="session")
def small(busybox_root):
    """Busybox as a .sqsh, a SIF and a layout. Its label asks for a directory to write to, as Isaac Lab's does."""
    directory = new_directory("small")
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    config = {"Env": ["PATH=/usr/bin:/bin", "B=image"], "Labels": {"imgbuild.writable": "/kit/cache"}}
    files = {"sqsh": directory / "an image.sqsh", "sif": directory / "an image.sif"}
    image = layout(directory / "image", [root, ["kit/cache/"]], config)
    imgbuild("convert", image, "--sqsh", files["sqsh"], "--sif", files["sif"])
    return files | {"layout": image}
