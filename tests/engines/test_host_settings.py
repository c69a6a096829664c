"""The host's proxy, certificates and mirrors, and the user's secrets, reach a build and stay out of the image."""

import re
import ssl
from pathlib import Path

import pytest
import requests

from testbed.bases import DEBIAN
from testbed.machine import imgbuild, imgbuild_json, run, write
from testbed.registries import basic
from testbed.runtimes import docker_run
from testbed.services import serving, web_server

pytestmark = pytest.mark.usefixtures("work")


def saved(engine, image):
    """Every layer and the whole config, uncompressed."""
    if engine == "builtin":
        engine, image = "docker", imgbuild_json("convert", f"builtin:{image}", "--tag", f"{image}-builtin")["image"]
    run(
        *(
            ["docker", "save", "-o", "i.tar", image]
            if engine == "docker"
            else [engine, "push", image, "docker-archive:i.tar"]
        )
    )
    return Path("i.tar").read_bytes()


@pytest.mark.parametrize("engine", ["docker", "buildah", "builtin"])
def test_proxy_index_and_secret_reach_steps_and_stay_out_of_the_image(busybox, engine, work):
    steps = """
        name: passed
        base: %s
        steps:
          - run: wget -O /page http://127.0.0.1:1/page
          - run: echo "$PIP_INDEX_URL $(cat /run/secrets/key)" | tr a-z A-Z >/seen
        checks:
          - {run: cat /page /seen, expect: "by proxy HTTP://127.0.0.1:2/OUR-INDEX KEY-WORD"}
    """
    write("imgbuild.yaml", steps % busybox)
    write("pip.conf", "[global]\nindex-url = http://127.0.0.1:2/our-index\n")
    with serving({"http://127.0.0.1:1/page": b"by proxy "}) as proxy:
        host = {"http_proxy": f"http://ada:proxy-word@{proxy.address}", "PIP_CONFIG_FILE": work / "pip.conf"}
        host |= {"KEY": "key-word", "PIP_INDEX_URL": None, "no_proxy": None, "NO_PROXY": None}
        done = imgbuild("build", "--engine", engine, "--secret", "id=key,env=KEY", env=host)
    image = saved(engine, "localhost/passed:latest") + done.stderr.encode()
    assert [word for word in (b"proxy-word", b"our-index", b"key-word") if word in image] == []


@pytest.fixture
def private_mirror(debian, work):
    """Debian's archive behind a certificate that nobody else trusts, as in a company."""
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", "key.pem", "-out", "ca.pem"]
    run("openssl", "req", "-x509", *key, "-subj", "/CN=mirror", "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("ca.pem", "key.pem")
    archive = docker_run(debian, "cat", "/etc/apt/sources.list").stdout.split()[1]

    def relay(request):
        server.credentials.add(request.headers.get("Authorization"))
        answer = requests.get(archive + request.path.removeprefix("/our-mirror"), timeout=120)
        return answer.status_code, {}, answer.content

    with web_server(relay, tls) as server:
        server.credentials = set()
        yield server


def test_packages_come_through_the_hosts_mirror_and_certificates(debian, private_mirror, work):
    write("imgbuild.yaml", f"name: mirrored\nbase: {debian}\nsteps: [packages: [sl]]\nchecks: [test -x /usr/games/sl]")
    host = {"IMGBUILD_DEBIAN_MIRROR": f"https://{private_mirror.address}/our-mirror", "SSL_CERT_FILE": work / "ca.pem"}
    imgbuild("build", "--engine", "docker", env=host)
    assert any("/sl_" in path for path in private_mirror.seen)
    image, sources = saved("docker", "localhost/mirrored:latest"), ["cat", "/etc/apt/sources.list"]
    assert b"our-mirror" not in image and Path("ca.pem").read_bytes().splitlines()[3] not in image
    assert docker_run("localhost/mirrored:latest", *sources).stdout == docker_run(debian, *sources).stdout


def test_a_bootstrapped_base_says_so_and_holds_nothing_of_the_host(debian):
    assert "imgbuild.base.bootstrapped" in run("docker", "image", "inspect", debian).stdout
    image = saved("docker", debian)
    servers = [line for line in Path("/etc/resolv.conf").read_bytes().splitlines() if line.startswith(b"nameserver")]
    assert servers and not [line for line in servers if b"\0" + line in image or b"\n" + line in image]


@pytest.mark.parametrize("engine", [pytest.param("docker", marks=pytest.mark.heavy), "builtin"])
def test_a_steps_own_edit_of_the_sources_stays_and_goes_through_the_mirror(remote_debian, private_mirror, work, engine):
    script = "sed -i.bak 's/ main$/ main contrib/' /etc/apt/sources.list && apt-get update && apt-get download sl"
    write("imgbuild.yaml", f"name: edited\nbase: {DEBIAN}\nsteps:\n  - run: {script}\n")
    mirror = f"https://ada:mirror-word@{private_mirror.address}/our-mirror/"
    imgbuild("build", "--engine", engine, env={"IMGBUILD_DEBIAN_MIRROR": mirror, "SSL_CERT_FILE": work / "ca.pem"})
    assert all(any(word in path for path in private_mirror.seen) for word in ("/contrib/", "/sl_"))
    assert private_mirror.credentials == {f"Basic {basic('mirror-word')}"}
    image = "localhost/edited:latest"
    assert not re.search(b"our-mirror|mirror-word", saved(engine, image))
    original = docker_run(DEBIAN, "cat", "/etc/apt/sources.list").stdout
    image += "-builtin" if engine == "builtin" else ""
    found = docker_run(image, "cat", "/etc/apt/sources.list.bak", "/etc/apt/sources.list").stdout
    assert found == original + original.replace(" main\n", " main contrib\n")


@pytest.mark.parametrize(
    ("engine", "script", "host"),
    [
        ("docker", "export -p >/etc/profile.d/saved.sh", {"https_proxy": "http://u:PW@127.0.0.1:9"}),
        ("buildah", "export -p >/etc/profile.d/saved.sh", {"https_proxy": "http://u:PW@127.0.0.1:9"}),
        (
            "builtin",
            "x=${PIP_INDEX_URL#*u:}; echo ${x%@*} >/etc/profile.d/saved.sh",
            {"PIP_INDEX_URL": "http://u:PW@127.0.0.1:9"},
        ),
        (
            "builtin",
            "env >/etc/profile.d/saved.sh; rm -r /bin/find /tmp/.imgbuild*",
            {"https_proxy": "u:PW@127.0.0.1:9"},
        ),
    ],
)
def test_a_step_that_would_leave_a_password_of_the_host_fails(busybox, engine, script, host):
    env = {name: value.replace("PW", "pass-w0rd") for name, value in host.items()}
    write("imgbuild.yaml", f"name: saved\nbase: {busybox}\nsteps:\n  - run: |\n      env; {script}\n")
    said = imgbuild("build", "--engine", engine, env=env, status=1).stderr
    assert all(text in said for text in ("imgbuild.yaml:4", "  /etc/profile.d/saved.sh\n", "would keep a password"))
    log = Path(said.split()[-1]).read_text()
    assert "127.0.0.1:9" in log and "pass-w0rd" not in said + log
