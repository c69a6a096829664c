"""No private file or password reaches an image or a log unless the recipe asks for it, and then the build says so."""

import hashlib
import os
import re
from pathlib import Path

import pytest

from imgbuild import Overrides, Recipe
from imgbuild.environment.credentials import holds_credential
from testbed.bases import derive
from testbed.layouts import entry, layout, tar
from testbed.machine import imgbuild, imgbuild_command, imgbuild_json, run, write
from testbed.runtimes import mounted
from testbed.services import web_server

pytestmark = pytest.mark.usefixtures("work")
KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'b3BlbnNzaC1r' * 6}\n-----END OPENSSH PRIVATE KEY-----\n"
PROJECT = {
    ".gitignore": ".env\n.venv/\n*.log\n",
    ".env": "WANDB_API_KEY=hush-1234\n",
    ".venv/lib/numpy.py": "",
    ".ssh/id_ed25519": KEY,
    "src/train.py": "print()",
    "src/run.log": "",
    "src/data/raw.bin": "",
}


def project(copy, base="localhost/none", *, repository=True):
    for name, text in PROJECT.items():
        write(name, text, 0o600)
    if repository:
        run("git", "init", "-q")
    write("imgbuild.yaml", f"name: app\nbase: {base}\nsteps:\n  - copy: {{to: /app/, {copy}}}\n")


def copied(recipe="imgbuild.yaml", **overrides):
    [step] = Recipe(Path(recipe)).plan("latest", Overrides(**overrides)).steps
    return set(step.members) - {".gitignore", ".dockerignore", recipe}


def files_in(sqsh, directory="app"):
    with mounted(sqsh) as root:
        return {str(path.relative_to(root / directory)) for path in (root / directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["generate", pytest.param("build", marks=pytest.mark.testbed)])
def test_a_credential_that_only_lies_in_a_copied_directory_stops_the_build(request, command):
    project("from: .", request.getfixturevalue("busybox") if command == "build" else "localhost/none")
    said = imgbuild(command, status=2).stderr
    assert "imgbuild.yaml:4:5" in said and "is not in git: .env, .ssh/id_ed25519\n" in said and "hush" not in said
    assert "--allow-file .env" in said and not Path("images").exists()
    assert "is not in git: .env\n" in imgbuild(command, "--allow-file", ".ssh", status=2).stderr
    run("git", "add", "--force", ".env")
    before = imgbuild(command, "--allow-file", ".ssh").stderr.partition("Building")[0]
    assert "imgbuild.yaml:4:5: this step copies what looks like a credential: .env\n" in before
    assert "what git ignores: .venv, src/run.log\n" in before and "`gitignore: true`" in before
    project("from: ., gitignore: true, exclude: [.ssh, .env]", Recipe(Path("imgbuild.yaml")).plan("latest").base)
    assert "warning" not in imgbuild(command).stderr


def test_outside_a_repository_no_credential_counts_as_tracked():
    project("from: .", repository=False)
    for command in (["generate"], ["matrix", "--format", "bake", "--image", "localhost/app"]):
        assert "is not in git: .env, .ssh/id_ed25519" in imgbuild(*command, status=2).stderr


def test_ignore_files_in_utf16_are_never_disregarded():
    project("from: .")
    write(".dockerignore", ".env\r\n.ssh\r\n.venv\r\nsrc\r\n".encode("utf-16"))
    assert copied() == set()
    Path(".dockerignore").unlink()
    project("from: ., gitignore: true")
    write("src/.gitignore", b"data\n" + "*.py\r\n".encode("utf-16-le"))
    assert "src/.gitignore:2" in (said := imgbuild("generate", status=2).stderr) and "not UTF-8" in said


def test_a_recipe_with_sites_and_the_builds_own_log_stay_out(busybox):
    sites = "sites: {big: {host: login.example.org}}"
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\n{sites}\nsteps: [copy: {{from: ., to: /app/}}]")
    write("train.py", "")
    run("sh", "-c", '"$@" >log 2>&1', "sh", *imgbuild_command(), "build", "--engine=builtin", "--format=sqsh")
    assert files_in("out/app-latest.sqsh") == {"train.py"}


def test_a_value_that_only_a_step_has_used_is_not_recorded(busybox):
    stage = f"FROM {busybox} AS made\nARG TOKEN\nRUN test $TOKEN && echo made >/made\n"
    write("Dockerfile", f"{stage}FROM {busybox}\nCOPY --from=made /made /made\n")
    [built] = imgbuild_json("build", "--file=Dockerfile", "--build-arg=TOKEN=hush-word", "--format=sqsh")
    steps = "[run: 'test ${{ vars.token }}']"
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nvars: {{token: none}}\nsteps: {steps}")
    imgbuild("build", "--set=token=hush-word", "--format=sqsh")
    for sqsh in (built["sqsh"], "out/app-latest.sqsh"):
        with mounted(sqsh) as root:
            assert (root / ".imgbuild/recipe.json").exists()
            assert not run("grep", "-rl", "hush-word", root, status=None).stdout


@pytest.mark.parametrize("repository", [True, False])
@pytest.mark.parametrize(
    ("copy", "expected"),
    [
        ("from: ., gitignore: true", {".ssh/id_ed25519", "src/train.py", "src/data/raw.bin"}),
        ("from: src, gitignore: true", {"train.py", "data/raw.bin"}),
        ("from: .venv, gitignore: true", {"lib/numpy.py"}),
        ("from: ., exclude: ['.*', '*.log', data/]", {"src/train.py"}),
        ("from: src, exclude: [/raw.bin, ./run.log]", {"train.py", "data/raw.bin"}),
        ("from: 'src/*', exclude: ['*.*', '!*.py']", {"train.py"}),
    ],
)
def test_exclude_and_gitignore_leave_files_out(copy, expected, repository):
    project(copy, repository=repository)
    assert copied() == expected


def test_gitignore_follows_git_for_tracked_files_and_nested_repositories():
    project("from: src, gitignore: true")
    run("git", "add", "--force", "src/run.log")
    run("git", "init", "-q", "src/data")
    write("src/data/.git/info/exclude", "*.bin\n")
    assert copied() == {"train.py", "run.log"}
    assert "needs git" in imgbuild("generate", env={"PATH": os.devnull}, status=2).stderr


def test_the_contexts_dockerignore_counts_for_a_recipe_in_a_subdirectory(work):
    project("from: .")
    Path("imgbuild.yaml").unlink()
    write(".dockerignore", "\ufeff.env\r\n.ssh\r\n.venv\r\nsrc\r\n!src/train.py\r\n".encode())
    write("docker/imgbuild.yaml", "name: app\nbase: localhost/none\nsteps: [copy: {from: .., to: /app/}]")
    assert copied("docker/imgbuild.yaml", context=work) == {"src/train.py"}


@pytest.mark.parametrize("engine", ["docker", "builtin"])
def test_secrets_and_our_own_outputs_are_never_copied(busybox, engine, work):
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: [copy: {{from: ., to: /app/}}]")
    os.link(write("keys/plain", "hush"), "second-name")
    options = ["--engine", engine, "--secret", "id=a,src=keys/plain", "--format", "sqsh", "--summary", "summary.md"]
    env = {"IMGBUILD_CACHE": work / "cache"} if engine == "docker" else {}
    for _ in range(2):
        said = imgbuild("build", *options, "--sbom", env=env).stderr
    assert files_in("out/app-latest.sqsh") == {"imgbuild.yaml"} and "keys/plain is not copied" in said
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: [copy: {{from: keys/plain, to: /app/}}]")
    assert "is a --secret" in imgbuild("build", *options, env=env, status=2).stderr


def test_what_the_recipe_plainly_asks_for_is_done_and_said(busybox):
    write("deploy", KEY)
    steps = "[copy: {from: deploy, to: /app/key}, env: {HF_TOKEN: hush}]"
    write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: {steps}")
    said = imgbuild("build", "--format", "sqsh").stderr
    assert "deploy looks like a" in said and "HF_TOKEN looks like a" in said
    assert files_in("out/app-latest.sqsh") == {"key"}


@pytest.mark.parametrize("engine", ["docker", "builtin"])
def test_a_step_that_leaves_a_secret_in_a_file_fails(busybox, engine):
    options, env = ["--engine", engine, "--secret", "id=a,env=A"], {"A": os.urandom(8).hex()}
    for rest, status in (("", 1), (" && rm /kept", 0)):
        write("imgbuild.yaml", f"name: app\nbase: {busybox}\nsteps: [run: cat /run/secrets/a >/kept{rest}]")
        said = imgbuild("build", *options, env=env, status=status).stderr
        assert ("would keep a --secret" in said) == bool(status) and env["A"] not in said


@pytest.mark.parametrize("url", ["http://ada:hush-word@{}/a.tar", "http://{}/a.tar?x=1&token=hush-word"])
@pytest.mark.parametrize("engine", ["docker", "builtin"])
def test_a_urls_password_is_in_no_log_and_no_error(busybox, url, engine):
    def build(data, status):
        digest = hashlib.sha256(data).hexdigest()
        step = f"fetch: {{url: '{url.format(server.address)}', sha256: {digest}, to: /app/, unpack: true}}"
        write("imgbuild.yaml", f"name: fetched\nbase: {busybox}\nsteps:\n  - {step}\n")
        done = imgbuild("build", "--engine", engine, status=status)
        return (
            done.stdout + done.stderr + Path(os.environ["IMGBUILD_CACHE"], "logs/fetched-latest.build.log").read_text()
        )

    served = []
    with web_server(lambda request: (200, {}, served.pop()) if served else (404, {}, b"")) as server:
        for data, status in ((tar([f"a={os.urandom(4).hex()}"]), 0), (os.urandom(600), 1)):
            served.append(data)
            assert "hush" not in build(data, status)
        assert "404" in (said := build(b"missing", 1)) and "hush" not in said
    assert "generated files hold this URL with its password" in (said := imgbuild("generate").stderr)
    assert "hush" not in said


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("/app/deploy", KEY, True),
        ("/app/account.json", '{"private_key": "%s"}' % KEY.replace("\n", "\\n"), True),  # noqa: UP031
        ("/root/.netrc", "machine a login b password c", True),
        ("/etc/pip.conf", "index-url = https://ada:word@example.org/simple", True),
        ("/app/train.py", f"login('hf_{'aB3' * 11}')", True),
        ("/root/.aws/config", "aws_secret_access_key = abc123def456", True),
        ("/app/.env.local", "DB_PASSWORD=hunter222", True),
        ("/app/.env.example", "DB_PASSWORD=hunter222", False),
        ("/app/.env.base", "ACCEPT_EULA=Y", False),
        ("/app/train.py", "hf_hub_download_with_cache_directory(token=token)", False),
        ("/app/parse.py", 'HEADER = "-----BEGIN PRIVATE KEY-----"', False),
        ("/app/ci.yaml", "url: https://ada:${TOKEN}@example.org\n# https://user:pass@example.org", False),
        ("/root/.ssh/id_rsa.pub", "ssh-rsa AAAA", False),
        ("/opt/env/lib/python3.12/site-packages/a/test.key", KEY, False),
    ],
)
def test_credentials_are_told_from_files_that_only_speak_of_them(path, text, expected):
    assert holds_credential(path, text.encode()) == expected


def test_adapt_makes_no_credential_readable_and_doctor_names_them(busybox_root):
    private = {"root/.ssh/id_rsa": KEY, "root/.ssh/config": "Host *", "root/bin/deploy.pem": KEY}
    hidden_by_the_home = {"root/.netrc": "password hush", "root/.aws/credentials": "hush"}
    files = [entry(f"{name}={text}", mode=0o600) for name, text in private.items()]
    files += [f"{name}={text}" for name, text in hidden_by_the_home.items()]
    top = [entry("root/.ssh/", mode=0o700), "root/.aws/", "root/bin/", entry("root/bin/tool=:", mode=0o700), *files]
    env = ["GIT_SSH_COMMAND=ssh -F /root/.ssh/config", "PATH=/root/bin:/bin:/usr/bin", "API_TOKEN=hush-hush"]
    layout("image", [run("tar", "-C", busybox_root, "-cf", "-", ".", text=False).stdout, top], {"Env": env})
    said = imgbuild("adapt", "image", "--sqsh", "a.sqsh")
    with mounted("a.sqsh") as root:
        names = ["root/bin/tool", *private, *hidden_by_the_home]
        assert [name for name in names if not run("cat", root / name, user=True, status=None).returncode] == names[:1]
    [finding] = (
        found for found in imgbuild_json("doctor", "a.sqsh", status=None)["findings"] if found["id"] == "credentials"
    )
    for name in ("/root/.ssh/id_rsa", "/root/bin/deploy.pem", "/root/.netrc", "/root/.aws/credentials", "API_TOKEN"):
        assert name in finding["message"] and name in said.stdout + said.stderr
    assert not re.search("hush|b3Bl", f"{finding}{said.stdout}{said.stderr}")


def test_doctor_finds_a_password_in_the_history(busybox):
    image = derive("argument", f"FROM {busybox}\nARG INDEX=https://ada:hush@example.org\nRUN true")
    findings = imgbuild_json("doctor", f"docker-daemon:{image}")["findings"]
    [finding] = (found for found in findings if found["id"] == "credentials")
    assert "config.history[" in finding["message"] and "hush" not in str(findings)
