"""`imgbuild convert`: its sources, its cache, its two files, and what it refuses."""

import base64
import json
import os
from pathlib import Path

import pytest

from testbed.layouts import add_blob, add_image, blob_path, entry, layout, manifest_of, tar, write_index
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, run, write
from testbed.runtimes import apptainer, enroot_container, mounted, needs_enroot, parse_env
from testbed.services import web_server
from testbed.slurm import needs_pyxis

BOTH = ("--sqsh", "a.sqsh", "--sif", "a.sif")
AWKWARD = {
    "SPACES": " -O2  -g ",
    "QUOTES": 'say "hi", it\'s fine',
    "WRAPPED": '"wrapped"',
    "DOLLAR": "$ORIGIN/lib",
    "BRACES": "x${HOME}y",
    "TICK": "`id`",
    "SLASH": "a\\b",
    "EMPTY": "",
    "ACCENTS": "é✓",
    "LINES": "one\ntwo\n",
    "ENROOT_OWN": "kept",
}


@pytest.fixture(autouse=True)
def own_cache(work, monkeypatch):
    monkeypatch.setenv("IMGBUILD_CACHE", str(work / "cache"))


@pytest.fixture
def runnable(busybox_root):
    config = {
        "Env": ["PATH=/opt/bin:/usr/bin:/bin", *(f"{name}={value}" for name, value in AWKWARD.items())],
        "Entrypoint": ["/bin/sh", "-c", 'printf "[%s]" "$PWD" "$@"', "sh"],
        "Cmd": ["it's", "$default"],
        "WorkingDir": "/my work",
        "Labels": {"owner": "ada"},
    }
    root = run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout
    return layout("image", [root, [".wh.etc"], ["etc/passwd=root:x:0:0::/root:/bin/sh\n", "etc/group"]], config)


def content_of(sqsh, path):
    with mounted(sqsh) as root:
        return (root / path).read_text()


def test_apptainer_runs_and_inspects_the_sif(runnable):
    digest = imgbuild_json("convert", runnable, *BOTH, env={"PATH": os.devnull})["digest"]
    assert apptainer("run", "a.sif").stdout == "[/my work][it's][$default]"
    assert apptainer("run", "a.sif", "a b", "$(id)", "", user=True).stdout == "[/my work][a b][$(id)][]"
    assert parse_env(apptainer("exec", "a.sif", "env", "-0").stdout).items() >= AWKWARD.items()
    assert apptainer("exec", "a.sif", "sh", "-c", "echo $TICK", options=["--env", "TICK=mine"]).stdout == "mine\n"
    labels = json.loads(run("apptainer", "inspect", "--json", "a.sif").stdout)["data"]["attributes"]["labels"]
    assert labels == {"owner": "ada", "imgbuild.source.digest": manifest_of("image")["config"]["digest"]}
    assert digest in content_of("a.sqsh", "etc/rc")
    assert run("siftool", "dump", "4", "a.sif", text=False).stdout == Path("a.sqsh").read_bytes()


@pytest.mark.testbed
def test_the_sif_can_be_signed():
    imgbuild("convert", layout("image", [["a=1"]]), "--sif", "a.sif")
    run("openssl", "genpkey", "-algorithm", "ed25519", "-out", "key.pem")
    run("openssl", "pkey", "-in", "key.pem", "-pubout", "-out", "public.pem")
    run("apptainer", "sign", "--key", "key.pem", "a.sif")
    run("apptainer", "verify", "--key", "public.pem", "a.sif")
    assert "Signature" in run("apptainer", "sif", "list", "a.sif").stdout and content_of("a.sif", "a") == "1"


@needs_enroot
def test_enroot_runs_the_sqsh(runnable):
    imgbuild("convert", runnable, "--sqsh", "a.sqsh")
    with enroot_container("a.sqsh") as start:
        assert start().stdout == "[/my work][it's][$default]"
        assert start("a b", "$(id)").stdout == "[/my work][a b][$(id)]"
        skip_entrypoint = ["--mount", f"{write('rc.local', 'exec env -0').absolute()}:/etc/rc.local"]
        assert parse_env(start(options=skip_entrypoint).stdout).items() >= AWKWARD.items()


@needs_pyxis
def test_pyxis_runs_the_sqsh(runnable, cluster, work):
    imgbuild("convert", runnable, "--sqsh", "a.sqsh")
    srun = [*cluster(user=True), "srun", f"--container-image={work}/a.sqsh"]
    assert parse_env(run(*srun, "env", "-0").stdout).items() >= AWKWARD.items()
    assert run(*srun, "pwd").stdout == "/my work\n"


def test_every_kind_of_source_gives_the_same_filesystem(dockerd, registry):
    layout("image", [["a=1", "b=2"], [".wh.a", "c=3"]], {"Env": ["A=1"], "Cmd": ["x"]})
    remote = f"{registry}/sources/app"
    for target in (f"docker://{remote}:1", "docker-archive:d.tar:localhost/app:1", "oci-archive:o.tar"):
        run("skopeo", "copy", "--dest-tls-verify=false", "oci:image", target)
    run("docker", "load", "--input", "d.tar")
    run("buildah", "pull", "docker-archive:d.tar")
    run("gzip", "--keep", "d.tar")
    pinned = json.loads(run("skopeo", "inspect", "--tls-verify=false", f"docker://{remote}:1").stdout)["Digest"]
    sources = [
        *("image", "oci:image:latest", "o.tar", "oci-archive:o.tar", "d.tar", "d.tar.gz"),
        *("docker-archive:d.tar:localhost/app:1", f"docker://{remote}:1", f"docker://{remote}@{pinned}"),
        *(f"docker://{registry}#sources/app:1", f"docker://{registry}#sources/app:{pinned}"),
        *(
            f"{prefix}localhost/app:1"
            for prefix in ("docker-daemon:", "dockerd://", "containers-storage:", "podman://")
        ),
    ]
    files = {}
    for number, source in enumerate(sources):
        made = imgbuild_json("convert", source, "--sqsh", "a.sqsh", env={"IMGBUILD_CACHE": f"cache{number}"})
        data = Path("a.sqsh").read_bytes()
        assert files.setdefault(made["digest"], data) == data, source
        assert content_of("a.sqsh", "c") == "3"
    assert len(files) <= 2  # skopeo writes the config anew for Docker's format.


@pytest.mark.parametrize("compression", ["", "+zstd"])
def test_layers_may_be_plain_or_zstd(compression):
    imgbuild("convert", layout("image", [["a=1"]], compression=compression), *BOTH)
    assert content_of("a.sif", "a") == "1"


@pytest.mark.testbed
def test_an_index_gives_the_platform_that_is_asked_for():
    images = [
        {**add_image("image", [[f"cpu={cpu}"]], architecture=cpu), "platform": {"os": system, "architecture": cpu}}
        for system, cpu in [("unknown", "unknown"), ("linux", "amd64"), ("linux", "arm64")]
    ]
    write_index("image", add_blob("image", {"schemaVersion": 2, "manifests": images}, "index.v1+json"))
    imgbuild("convert", "image", "--platform", "linux/arm64", *BOTH)
    assert content_of("a.sqsh", "cpu") == "arm64" and "arm64" in run("siftool", "header", "a.sif").stdout
    message = imgbuild("convert", "image", "--platform", "ppc64le", *BOTH, status=1).stderr
    assert "no linux/ppc64le version; it has linux/amd64, linux/arm64" in message


@pytest.mark.testbed
def test_a_cached_layer_is_not_read_again():
    lower = [entry("big", os.urandom(1 << 20)), "a=1"]
    assert imgbuild_json("convert", layout("one", [lower]), *BOTH)["compressed"] == 1
    layout("two", [lower, ["a=2"]])
    imgbuild("convert", "two", "--sqsh", "cold.sqsh", "--sif", "cold.sif", user=True)
    blob_path("two", manifest_of("two")["layers"][0]).unlink()
    assert imgbuild_json("convert", "two", *BOTH)["compressed"] == 1
    assert all(Path(f"a.{kind}").read_bytes() == Path(f"cold.{kind}").read_bytes() for kind in ("sqsh", "sif"))


@pytest.mark.testbed
def test_files_are_written_again_only_if_something_changed():
    layout("image", [["a=1"]])
    assert [imgbuild_json("convert", "image", *BOTH)["written"] for _ in range(2)] == [True, False]
    good = Path("a.sif").read_bytes()
    Path("a.sif").write_bytes(bytes(len(good)))
    assert imgbuild_json("convert", "image", *BOTH)["written"] and Path("a.sif").read_bytes() == good
    assert imgbuild_json("convert", "image", *BOTH, "--compression", "zstd")["written"]
    restarted = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"']
    again = [*imgbuild_command(), "convert", "image", *BOTH, "--compression", "zstd", "--json"]
    # The files have reached the disk, so a restart is no reason.
    assert not json.loads(run(*restarted, write("boot", "another"), *again).stdout)["written"]


def test_a_cache_entry_that_is_cut_short_is_made_again():
    imgbuild("convert", layout("image", [["a=1"]]), *BOTH)
    [cached] = Path("cache/layers").iterdir()
    cached.write_bytes(cached.read_bytes()[:-9])
    assert imgbuild_json("convert", "image", "--sqsh", "b.sqsh")["compressed"] == 1
    assert content_of("b.sqsh", "a") == "1"


def test_source_date_epoch_limits_every_time():
    imgbuild("convert", layout("image", [["new=1", entry("old=1", mtime=5)]]), *BOTH, env={"SOURCE_DATE_EPOCH": 99})
    with mounted("a.sqsh") as root:
        assert [(root / name).stat().st_mtime for name in ("new", "old", "etc/rc")] == [99, 5, 99]


NOISE = tar([entry("noise", os.urandom(300_000)), "after=1"])


def swapped_layer():
    layout("image", [["a=1"]])
    blob_path("image", manifest_of("image")["layers"][0]).write_bytes(tar(["a=2"]))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layout("image", [NOISE], spoil=lambda data: data[:-5000]), "truncated or damaged"),
        (lambda: layout("image", [NOISE], compression="+zstd", spoil=lambda data: data[:-5000]), "damaged"),
        (lambda: layout("image", [NOISE[:200_000]]), "middle of a file"),
        (lambda: layout("image", [NOISE.replace(b"after", b"AFTER")]), "header is not valid"),
        (swapped_layer, "its bytes have the digest"),
        (lambda: layout("image", [["a => nothing"]]), "hard link to /nothing"),
        (lambda: layout("image", [["a -> a", "a/b=1"]]), "loop"),
        (lambda: layout("image", [["n" * 256]]), "limit of 255"),
        (lambda: layout("image", [[entry("d/" * 2049 + "f=1")]]), "deeper than the limit of 2,048"),
        (lambda: layout("image", [[entry("f=1", pax_headers={"a": "b" * (17 << 20)})]]), "limit of 16 MiB"),
        (lambda: layout("image", [[entry("bomb", pax_headers={"GNU.sparse.size": str(17 << 30)})]]), "16 GiB unpacked"),
        (lambda: write("image/index.json", b" " * (17 << 20)), "16 MiB"),
        (lambda: layout("image", [], {"Env": "A=1"}), "config is malformed"),
        (lambda: write("image/index.json", '{"manifests": [{"digest": "../../etc/passwd"}]}'), "not a sha256"),
        (lambda: write("image", "just text"), "not a whole tar archive"),
        (lambda: write("image", Path("a.sif").read_bytes()[:37_000]), "truncated or damaged"),
        (lambda: None, "docker://image"),
    ],
)
def test_a_bad_source_is_named_and_leaves_the_old_files(make, words):
    imgbuild("convert", layout("good", [["old=1"]]), *BOTH)
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    make()
    failed = imgbuild("convert", "image", *BOTH, status=None)
    assert failed.returncode in (1, 2) and words in failed.stderr
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file() and path.name != "image"} == before


@pytest.mark.testbed
def test_a_full_disk_leaves_both_old_files(work):
    (work / "small").mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=550k", "tmpfs", "small")
    try:
        outputs = ("--sqsh", "small/a.sqsh", "--sif", "small/a.sif")
        imgbuild("convert", layout("old", [["a=old"]]), *outputs)
        assert "No space left" in imgbuild("convert", layout("new", [NOISE]), *outputs, status=1).stderr
        assert sorted(path.name for path in Path("small").iterdir()) == ["a.sif", "a.sqsh"]
        assert content_of("small/a.sqsh", "a") == content_of("small/a.sif", "a") == "old"
    finally:
        run("umount", "--lazy", "small")


def test_a_registry_with_tokens_gets_the_credentials_and_its_storage_does_not(work):
    layout("image", [["a=1"]])
    credentials = base64.b64encode(b"ada:word").decode()

    def storage(request):
        blob = blob_path("image", {"digest": request.path[1:]})
        return (400, {}, b"") if "Authorization" in request.headers else (200, {}, blob.read_bytes())

    def registry(request):
        given = request.headers.get("Authorization")
        if request.path.startswith("/token"):
            return (200, {}, b'{"token": "pass"}') if given == f"Basic {credentials}" else (401, {}, b"")
        if given != "Bearer pass":
            challenge = f'Bearer realm="http://{server.address}/token",service="s",scope="repository:app:pull,push"'
            return 401, {"WWW-Authenticate": challenge}, b""
        if "/manifests/" in request.path:
            return 200, {}, json.dumps(manifest_of("image")).encode()
        return 307, {"Location": f"http://{blobs.address}/{request.path.rpartition('/')[2]}"}, b""

    with web_server(storage) as blobs, web_server(registry) as server:
        source = f"docker://{server.address}/app:1"
        assert "refused access" in imgbuild("convert", source, *BOTH, status=1).stderr
        write("config.json", json.dumps({"auths": {server.address: {"auth": credentials}}}))
        imgbuild("convert", source, *BOTH, env={"DOCKER_CONFIG": work})
    assert content_of("a.sqsh", "a") == "1"
