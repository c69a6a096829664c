"""What `submit` sends of a project, and how variables get to a job."""

import json
import os
import random
import stat
import tempfile
from pathlib import Path

import pytest

from imgbuild.cluster.project import MAX_BYTES, MAX_FILES, select
from imgbuild.launch.command import named_files
from testbed.machine import USER, imgbuild, imgbuild_command, run, write
from testbed.runtimes import listing
from testbed.services import wait_until
from testbed.slurm import RUNTIMES, requeue, wait_for_queue
from testbed.ssh import HOST, LoginNode

pytestmark = pytest.mark.usefixtures("work")
# As Hydra does, it reads configs/ and makes a directory in outputs/, both by relative paths.
TRAIN = """
    import os, pathlib, sys
    from lib.model import fit

    config = dict(line.split(": ") for line in pathlib.Path("configs/train.yaml").read_text().splitlines())
    config.update(word.split("=") for word in sys.argv[1:])
    out = pathlib.Path("outputs/run/.hydra")
    out.mkdir(parents=True)
    (out / "config.yaml").write_text(str(config))
    (out.parent / "loss").write_text(str(fit(float(config["rate"]), int(os.environ.get("ARRAY_TASK_ID", 0)))))
    print("trained")
"""


@pytest.fixture
def login(cluster):
    return LoginNode(cluster)


@pytest.fixture
def recipe():
    write("imgbuild.yaml", "name: app\nbase: localhost/unused")


def submit(login, *argv, **options):
    return imgbuild("submit", "--host", HOST, *argv, **{**options, "env": login.env | options.get("env", {})})


def queued(login, *argv, **options):
    return json.loads(submit(login, "--json", *argv, **options).stdout)


def written(directory):
    files = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return {
        str(path) for path in files if not path.parts[0].startswith(".imgbuild-") and "__pycache__" not in path.parts
    }


def test_a_hydra_style_project_runs_with_one_line_here_and_as_a_sweep(login, debian):
    write("imgbuild.yaml", f"name: hydra-style\nbase: {debian}\nsteps: [packages: python3-minimal]")
    write("scripts/train.py", TRAIN)
    write("scripts/lib/model.py", "def fit(rate, seed): return rate + seed")
    write("configs/train.yaml", "rate: 0.1\nepochs: 1")
    write(".gitignore", "outputs/")
    line = ["--engine=docker", "--", "python3", "scripts/train.py", "rate=0.5"]
    assert imgbuild("run", *line).stdout == "trained\n" and Path("outputs/run/loss").read_text() == "0.5"
    done = submit(login, "--array=0-3", "--follow", "--json", *line)
    assert done.stderr.count("trained\n") == 4 and "Building" not in done.stderr and "warning" not in done.stderr
    for task in range(4):
        results = Path(json.loads(done.stdout)["results"].replace("*", str(task)))
        assert written(results) == {"outputs/run/loss", "outputs/run/.hydra/config.yaml"}
        assert (results / "outputs/run/loss").read_text() == str(task + 0.5)


def test_a_queued_job_runs_the_project_as_it_was_submitted(cluster, small, recipe, work):
    argv = [*cluster(True), *imgbuild_command(True), "submit", small["sif"], "--hold", "--json", "--remote-dir=kept"]
    jobs = []
    for text in ("first", "second", "third", "fourth"):
        write("train.sh", f"ls -A >listing; echo {text} >result")
        jobs.append(json.loads(run(*argv, "--", "sh", "train.sh").stdout))
    write("train.sh", "echo edited >result")
    run(*cluster(), "scontrol", "release", ",".join(job["job"] for job in jobs))
    wait_for_queue(cluster)
    assert [Path(job["results"], "result").read_text() for job in jobs] == [
        "first\n",
        "second\n",
        "third\n",
        "fourth\n",
    ]
    assert Path(jobs[3]["results"], "listing").read_text().split() == [
        ".imgbuild-job",
        ".imgbuild-record.json",
        "home",
        "imgbuild.yaml",
        "listing",
        "train.sh",
    ]
    # Neither their directories nor their logs are in the next project, or in an image.
    assert set(map(str, select(work, []).sizes)) == {"imgbuild.yaml", "train.sh"}
    write("imgbuild.yaml", "name: app\nbase: localhost/unused\nsteps: [copy: {from: ., to: /app/}]")
    imgbuild("generate", "--output", out := work.with_suffix(".out"))
    assert not [path for path in out.rglob("*") if path.name in ("result", "kept")]


def test_an_edit_sends_only_itself_and_a_version_is_stored_once(login, small, recipe):
    write("weights", random.Random(0).randbytes(5_000_000))
    sent = []
    for text in ("one", "two", "two"):
        write("train.sh", f"echo {text}; echo spoilt >weights")
        sent.append(queued(login, small["sif"], "--follow", "--", "sh", "train.sh")["sent"])
    assert sent[0] > 5_000_000 and 0 < sent[1] < 2000 and sent[2] == 0
    store = login.home / "imgbuild/projects"
    stored = [path.stat() for path in store.glob("*/weights")]
    assert [status.st_size for status in stored] == [5_000_000] * 2 and stored[0].st_ino == stored[1].st_ino
    assert {stat.S_IMODE(path.stat().st_mode) for path in (store, *store.iterdir())} == {0o700}


def test_a_requeue_overwrites_nothing_that_the_job_has_changed(login, cluster, small, recipe):
    write("state", "0")
    write("count.sh", 'echo $(($(cat state) + 1)) >state; touch "up-$(cat state)"; [ -e up-2 ] || sleep 93')
    job = queued(login, small["sif"], "--", "sh", "count.sh")
    wait_until(Path(job["results"], "up-1").exists, "the first attempt")
    requeue(cluster, job["job"])
    wait_for_queue(cluster)
    assert written(job["results"]) == {"state", "up-1", "up-2"}, Path(job["log"]).read_text()


@pytest.mark.parametrize("kind", RUNTIMES)
def test_a_requeue_brings_back_nothing_that_the_job_has_deleted(login, cluster, small, recipe, kind):
    for name in ("todo/a", "todo/b", "gone/c", "configs/d", "configs/unused", "more/e"):
        write(name, name)
    script = 'for f in todo/*; do [ ! -f "$f" ] || { cat "$f" >>done; rm "$f"; }; done; rm -rf gone; '
    script += 'if [ -z "$SLURM_RESTART_COUNT" ]; then touch up; sleep 99; fi; '
    script += (
        'test -f configs/unused && ln -s configs/d used && ln -s "$PWD/more" all && touch todo/new && ! mkdir /out'
    )
    job = queued(login, small[kind], "--", "sh", "-c", script)
    wait_until(Path(job["results"], "up").exists, "the first attempt")
    requeue(cluster, job["job"])
    wait_for_queue(cluster)
    assert written(job["results"]) == {"up", "done", "todo/new", "used", "configs/d", "more/e"}
    assert Path(job["results"], "done").read_text() == "todo/atodo/b"
    assert "Read-only file system" in Path(job["log"]).read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--output=absent/%j.log"], "Slurm will not make it"),
        (["--results=/etc/passwd/%j"], "--results: you cannot make"),
        (["--stage=a", "--stage", "b"], "--stage takes one path"),
    ],
)
def test_a_job_that_could_not_keep_its_files_is_not_queued(login, small, options, words):
    assert words in submit(login, small["sif"], *options, "--", "true", status=2).stderr


def test_a_link_that_leads_out_of_the_project_is_named(login, small, recipe):
    Path("outside").symlink_to(small["sif"])
    assert "not sent: outside" in submit(login, small["sif"], "--dry-run", "--", "true").stderr


def test_jobs_that_share_results_each_work_in_their_own_directory(login, small, recipe):
    command = ["--results=shared", "--follow", "--", "sh", "-c", "echo $0 >own; echo $0 >/final_log/$0"]
    jobs = [queued(login, small["sif"], *command, word)["job"] for word in ("a", "b")]
    assert written(login.home / "imgbuild/shared") - {f"job-{job}/.imgbuild-job" for job in jobs} == {
        "a",
        "b",
        *(f"job-{job}/{name}" for job in jobs for name in ("own", ".imgbuild-record.json")),
    }


def test_it_starts_where_run_would_and_links_stay_inside_the_project(login, small, recipe, work, monkeypatch):
    write("configs/base", "found")
    write("experiment/data.csv", ", staged")
    Path("experiment/config").symlink_to(work / "configs/base")
    monkeypatch.chdir("experiment")
    options = ["--recipe=../imgbuild.yaml", "--stage=data.csv", "--follow"]
    job = queued(login, small["sif"], *options, "--", "sh", "-c", "cat config data.csv /dataset/data.csv >out")
    assert written(job["results"]) == {"experiment/out"}
    assert Path(job["results"], "experiment/out").read_text() == "found, staged, staged"


def test_workdir_sends_no_project_and_starts_in_the_clusters_directory(login, small, recipe):
    write("train.sh", "echo here")
    write(login.home / "code/train.sh", "echo there")
    assert "\nthere\n" in submit(login, small["sif"], "--workdir=~/code", "--follow", "--", "sh", "train.sh").stdout
    assert not list((login.home / "imgbuild/projects").iterdir())
    said = submit(login, small["sif"], "--workdir=.", "--", "sh", "train.sh", status=2).stderr
    assert "would not have train.sh" in said
    assert "there is no" in submit(login, small["sif"], "--workdir=absent", "--", "true", status=2).stderr


def test_without_a_recipe_a_job_on_a_host_starts_in_its_empty_directory(login, small):
    write("private", "")
    assert "[home]" in submit(login, small["sif"], "--follow", "--", "sh", "-c", "echo [$(ls)]").stdout


def test_what_a_project_leaves_out(work):
    left_out = [".git/HEAD", ".venv/pyvenv.cfg", "env/conda-meta/history", "imgbuild.lock", "out/app-latest.sif"]
    left_out += [
        "ignored/f",
        "sub/x.log",
        "any name/.imgbuild-job",
        "slurm-12.out",
        "sub/slurm-13_4.out",
        "data/f",
        "key",
    ]
    left_out += [f"remote/{name}/f" for name in ("needs", "incoming", "images", "data")]
    kept = ["train.py", "sub/kept", ".hidden", "job-descriptions/f"]
    for name in (*left_out, *kept):
        write(name, "")
    run("rm", "-r", ".git")
    run("git", "init", "--quiet")
    write(".gitignore", "ignored/")
    write("sub/.gitignore", "*.log")
    Path("link to key").symlink_to("key")
    os.mkfifo("pipe")
    found = select(work, [Path("data"), Path("link to key")])
    assert set(map(str, found.sizes)) == {*kept, ".gitignore", "sub/.gitignore"}


def test_a_repository_that_ignores_the_whole_project_is_not_its_own(work):
    run("git", "init", "--quiet")
    write(".gitignore", "*")
    for name, text in {".gitignore": ".env", ".env": "", "train.py": ""}.items():
        write(f"code/project/{name}", text)
    assert set(map(str, select(work / "code/project", []).sizes)) == {".gitignore", "train.py"}


@pytest.mark.parametrize("limit", ["files", "bytes"])
def test_a_project_over_the_limit_is_refused_with_what_is_to_blame(recipe, limit):
    os.truncate(write("src/models/best.pt", ""), MAX_BYTES + 1 if limit == "bytes" else 1)
    Path("frames/left").mkdir(parents=True)
    for number in range(MAX_FILES if limit == "files" else 0):
        Path(f"frames/left/{number}").touch()
    said = imgbuild("submit", "--host=nowhere.invalid", "--", "true", status=2).stderr
    assert ("frames/left: 10,000 files" if limit == "files" else "src/models/best.pt: 200 MB") in said
    assert all(way in said for way in (".gitignore", "--stage", "--bind"))


@pytest.mark.parametrize(
    ("command", "scripts", "others"),
    [
        (["python", "-u", "a.py", "--config=c.yaml", "b.py"], ["a.py"], ["c.yaml", "b.py"]),
        (["./tool", "--out", "b.py"], ["./tool"], ["b.py"]),
        (["tool", "--out", "b.py"], [], ["b.py"]),
        (["python3", "-m", "pkg.train", "c.yaml"], ["pkg/train.py"], ["c.yaml"]),
        (["torchrun", "--standalone", "a.py"], ["a.py"], []),
        (["mpiexec", "-n", "2", "./tool", "c.yaml"], ["./tool"], ["c.yaml"]),
        (["bash", "-ec", "python a.py >c.yaml && sh b.py 'x"], [], []),
        (["bash", "-ec", "python a.py >c.yaml && ./tool"], ["a.py", "./tool"], ["c.yaml"]),
    ],
)
def test_a_commands_scripts_are_told_from_its_other_files(command, scripts, others):
    for name in ("a.py", "b.py", "c.yaml", "pkg/train.py"):
        write(name, "")
    write("tool", "", 0o755)
    found = list(named_files(command))
    assert [[named.path for named in found if named.is_run == is_run] for is_run in (True, False)] == [scripts, others]


@pytest.mark.parametrize("script", ["build/train.py", "outside.py", "{}/kept.py", "../outside.py"])
def test_a_script_that_the_job_would_lack_stops_it(work, script, monkeypatch):
    write("outside.py", "")
    Path("project").mkdir()
    monkeypatch.chdir("project")
    for name, text in {
        "imgbuild.yaml": "name: app\nbase: localhost/unused",
        ".gitignore": "build",
        "build/train.py": "",
        "kept.py": "",
    }.items():
        write(name, text)
    Path("outside.py").symlink_to(work / "outside.py")
    said = imgbuild("submit", "--host=nowhere.invalid", "--", "python", script.format(Path.cwd()), status=2).stderr
    assert f"the job would not have {script.format(Path.cwd())}" in said


def test_a_mistyped_script_is_not_queued():
    recipe = write("project/imgbuild.yaml", "name: a\nbase: localhost/unused:1")
    write("project/train.py", "")
    said = imgbuild("submit", "--recipe", recipe, "--host=nowhere.invalid", "--", "python", "trian.py", status=2).stderr
    assert "there is no trian.py" in said and 'Did you mean "train.py"' in said


def test_a_dry_run_says_what_would_be_sent_and_changes_nothing(login, cluster, busybox, work):
    write("imgbuild.yaml", f"name: dry\nbase: {busybox}")
    for name, text in {
        ".gitignore": "*.ckpt",
        "old.ckpt": "",
        "train.sh": "",
        "data/f": "",
        ".env": "TOKEN=hush",
    }.items():
        write(name, text)
    argv = ["--engine=docker", "--stage=data", "--env-file=.env", "--gpus=2", "--", "sh", "train.sh", "--out=old.ckpt"]
    cache = {"IMGBUILD_CACHE": work.with_suffix(".cache")}

    def jobs():
        return set(run(*cluster(), "squeue", "--states=all", "--format=%i").stdout.split())

    before, known = [listing(path) for path in (work, login.home)], jobs()
    done, facts = submit(login, "--dry-run", *argv, env=cache), queued(login, "--dry-run", *argv, env=cache)
    assert before == [listing(path) for path in (work, login.home)] and jobs() <= known  # Slurm forgets old ones.
    assert not [path for path in cache["IMGBUILD_CACHE"].rglob("*") if path.is_file()]
    assert run("docker", "image", "inspect", "localhost/dry:latest", status=None).returncode
    assert all(
        words in done.stdout for words in ("built", "3 files", "--gpus=2", "TOKEN", "sh train.sh", "imgbuild/job-N")
    )
    assert "will not when the job starts: old.ckpt" in done.stderr and "hush" not in done.stdout + str(facts)
    assert (facts["files"], facts["left_out"]) == (
        [".gitignore", "imgbuild.yaml", "train.sh"],
        [".env", "data", "old.ckpt"],
    )


@pytest.mark.parametrize("kind", RUNTIMES)
def test_values_reach_the_command_and_nothing_else(cluster, small, recipe, kind):
    hush = (
        f"hush{os.urandom(4).hex()}-"  # Slurm may still have an earlier test's job, with the whole login environment.
    )
    login = LoginNode(cluster, BOTH=f"{hush}of-the-cluster")
    secrets = {name: f"{hush}{os.urandom(4).hex()}" for name in ("OURS", "TYPED", "FILED", "BOTH")}
    write(".env", f"# a comment\r\nexport FILED='{secrets['FILED']}'\r\nTYPED=overridden\r\n".encode("utf-8-sig"))
    write("show.sh", 'echo "$OURS $TYPED $FILED $BOTH" | tr a-z A-Z >seen; until [ -e stop ]; do sleep 0.1; done')
    options = ["--env=OURS", f"--env=TYPED={secrets['TYPED']}", "--env-file=.env", "--env=BOTH"]
    job = queued(
        login, small[kind], *options, "--", "sh", "show.sh", env={name: secrets[name] for name in ("OURS", "BOTH")}
    )
    seen = wait_until(lambda: (path := Path(job["results"], "seen")).exists() and path.read_text(), "the command")
    public = [run("ps", "-eww", "-o", "args"), run(*cluster(), "scontrol", "write", "batch_script", job["job"], "-")]
    state = Path(cluster()[-1].partition("=")[2]).with_name("state")
    holders = run("grep", "-rl", hush, login.home, state).stdout.split()
    write(Path(job["results"], "stop"), "")
    wait_for_queue(cluster)
    assert seen == " ".join([*list(secrets.values())[:3], f"{hush}of-the-cluster\n"]).upper()
    assert not any(hush in done.stdout for done in public)
    [file] = map(Path, holders)
    assert (file.parent, stat.S_IMODE(file.stat().st_mode)) == (login.home / "imgbuild/variables", 0o600)
    assert file.owner() == USER and secrets["BOTH"] not in file.read_text()
    submit(login, small[kind], "--keep=0", "--follow", "--", "true")  # Otherwise it stays for `jobs rerun`.
    assert not file.exists()


def test_a_variable_that_nobody_has_is_an_error_as_soon_as_that_is_certain(login, small):
    said = submit(login, small["sif"], "--env=NOT_SET_ANYWHERE", "--", "true", status=2).stderr
    assert f"neither you nor {HOST} has a variable" in said and not (login.home / "imgbuild").exists()
    argv = [small["sif"], "--env=LATE", "--env=SLURM_JOB_ID", "--follow"]
    assert "[set]" in submit(login, *argv, "--setup=export LATE=set", "--", "sh", "-c", "echo [$LATE]").stdout
    done = submit(login, *argv, "--setup=true", "--", "echo", "ran", status=1)
    assert "--env LATE: the job has no variable" in done.stdout and "ran\n" not in done.stdout


@pytest.mark.parametrize("line", ['TOKEN="hush', "TO KEN=hush", "1TOKEN=hush"])
def test_a_bad_line_of_a_dotenv_file_is_named_and_not_shown(line):
    write(".env", f"A=1\n\n{line}\n")
    said = imgbuild("submit", "a.sif", "--env-file=.env", "--", "true", status=2).stderr
    assert said.startswith(".env:3:") and "hush" not in said


def test_a_site_gives_a_workdir_and_a_dotenv_file(login, small):
    write("settings/lab.env", "A=1")
    site = f"{{host: {HOST}, workdir: '~', env-file: settings/lab.env}}"
    write("imgbuild.yaml", f"name: app\nbase: localhost/unused\nsites: {{lab: {site}}}")
    facts = json.loads(
        imgbuild("submit", small["sif"], "--site=lab", "--dry-run", "--json", "--", "true", env=login.env).stdout
    )
    assert (facts["workdir"], facts["variables"], facts["project"]) == (str(login.home), ["A"], None)


def test_a_home_is_no_project(work, recipe):
    write("train.sh", "")
    said = imgbuild("submit", "--host=nowhere.invalid", "--", "sh", "train.sh", env={"HOME": work}, status=2).stderr
    assert "other than your home" in said


def test_an_ignored_directory_need_not_be_readable(cluster, small, recipe):
    write(".gitignore", "database")
    write("database/f", "").parent.chmod(0o700)
    run(*cluster(True), *imgbuild_command(True), "submit", small["sif"], "--dry-run", "--", "true")
    write(".gitignore", "")
    said = run(*cluster(True), *imgbuild_command(True), "submit", small["sif"], "--", "true", status=2).stderr
    assert "cannot read database, which is in the project" in said


@pytest.mark.parametrize("staged", ["data", "data/train"])
@pytest.mark.parametrize("kind", RUNTIMES)
def test_staged_data_behind_a_link_is_at_its_relative_path_here_and_there(login, small, recipe, kind, staged):
    with tempfile.TemporaryDirectory(dir="/tmp") as elsewhere:
        write(f"{elsewhere}/train/f", "[found]")
        Path("data").symlink_to(elsewhere)
        command = [f"--stage={staged}", "--", "cat", "data/train/f"]
        assert imgbuild("run", small[kind], *command).stdout == "[found]"
        assert "[found]" in submit(login, small[kind], "--follow", *command).stdout
