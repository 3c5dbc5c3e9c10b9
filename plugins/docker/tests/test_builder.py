"""The builder, on Podman's API and real registries."""

import base64
import functools
import io
import json
import os
import socket
import subprocess
import tarfile
import time
import urllib.request
import uuid

import bcrypt
import pytest
from asyncjobx_docker.api import credentials
from asyncjobx_docker.api.daemon import Daemon
from asyncjobx_docker.builder.builder import DockerBuilder
from asyncjobx_docker.options import BuilderOptions

from asyncjobx import (
    AppDef,
    BackendUnavailableError,
    ConfigError,
    InvalidOptionError,
    Role,
    Runner,
    Workspace,
    WorkspaceError,
)
from asyncjobx.plugins import WorkspaceContext
from asyncjobx.testing import FakeScheduler

live = pytest.mark.service("podman", "registry")


@pytest.fixture
async def builder():
    made = []

    def make(remote=False, home=None, **options):
        context = WorkspaceContext(
            options=BuilderOptions(**options), remote=remote, directory=None, home=home
        )
        made.append(DockerBuilder(context))
        return made[-1]

    yield make
    for one in made:
        await one.close()


@pytest.fixture
def project(tmp_path):
    def write(files, image="base:1", name="project"):
        for path, text in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        return Role("w", image, workspace=Workspace({str(tmp_path / name): ""}))

    return write


@pytest.fixture
def docker_config(tmp_path, monkeypatch):
    """Writes config.json, and helpers that are shell scripts."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def write(config, **helpers):
        (tmp_path / "config.json").write_text(json.dumps(config))
        for name, script in helpers.items():
            (tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / f"docker-credential-{name}").chmod(0o755)

    return write


async def build(builder, role):
    plan, heard = await builder.plan(role), []
    await builder.build(plan, lambda *report: heard.append(report))
    return plan.image, heard


def steps(heard):
    return {what.split()[0] for what, _, _ in heard}


FILES = ["a.csv", "keep.csv", "data/x", "data/deep/y.csv", "src/main.py", "src/data/z", "#x"]


@pytest.mark.parametrize(
    ("rules", "left_out"),
    [
        ("data/", ["data/x", "data/deep/y.csv"]),
        ("/data\r\n", ["data/x", "data/deep/y.csv"]),
        ("# a bare carriage return ends no line\ra.csv\n", []),
        ("**/data", ["data/x", "data/deep/y.csv", "src/data/z"]),
        ("*.csv\n!keep.csv", ["a.csv"]),
        ("!keep.csv\n*.csv", ["a.csv", "keep.csv"]),
        ("**/*.csv", ["a.csv", "keep.csv", "data/deep/y.csv"]),
        ("*\n!src\n!.dockerignore", ["a.csv", "keep.csv", "data/x", "data/deep/y.csv", "#x"]),
        ("data\n!data/deep/y.csv", ["data/x"]),
        ("data\n!**/*.csv", ["data/x"]),
        ("data/**", ["data/x", "data/deep/y.csv"]),
        ("*/?", ["data/x"]),
        ("[^b-z].csv", ["a.csv"]),
        ("#x", []),
        ("\\#x", ["#x"]),
        ("./src/../a.csv  ", ["a.csv"]),
        (".", []),
    ],
)
async def test_dockerignore(builder, project, rules, left_out):
    plan = await builder().plan(project({**dict.fromkeys(FILES, ""), ".dockerignore": rules}))
    assert set(plan.files) == {*FILES, ".dockerignore"} - set(left_out)


async def test_the_other_ignore_files_apply_too_but_spare_the_dockerfile(builder, project):
    rules = {".dockerignore": "!a\nb", ".gitignore": "a\nDocker*\n.*", ".asyncjobxignore": "!b"}
    files = dict.fromkeys(["a", "b", "c", "Dockerfile.torchx"], "")
    plan = await builder().plan(project(files | rules))
    assert plan.files == ["Dockerfile.torchx", "c"]
    assert plan.left_out[-1].rule == "the rule 'b' at .dockerignore:2"


async def test_a_byte_order_mark_hides_no_base(builder, project):
    plan = await builder().plan(project({"Dockerfile.torchx": "\ufeffFROM other:1\r\n"}))
    assert plan.ref.bases() == ["other:1"]


@pytest.mark.parametrize("rule", ["[a", "!", "a\\", "[z-a]"])
async def test_a_bad_pattern_is_named(builder, project, rule):
    with pytest.raises(WorkspaceError, match="is no pattern"):
        await builder().plan(project({".dockerignore": rule}))


async def test_the_name_follows_content_and_base_but_not_place(builder, project):
    plan = builder(True, image_repo="host:5/a/b", docker_host="unix:///nonexistent").plan
    first = await plan(project({"a": "1"}))
    assert first.image == f"host:5/a/b:{first.digest}"
    assert (await plan(project({"a": "1"}, name="elsewhere"))).image == first.image
    assert (await plan(project({"a": "1"}, image="base:2"))).image != first.image
    assert (await plan(project({"a": "2"}))).image != first.image


async def test_image_repo_is_asked_for_and_checked(builder, project):
    with pytest.raises(InvalidOptionError, match=r"image_repo=.*--workspace ''"):
        await builder(True).plan(project({"a": ""}))
    with pytest.raises(InvalidOptionError, match="no tag"):
        await builder(True, image_repo="host/name:v1").plan(project({"a": ""}))


async def test_without_a_daemon_the_error_names_it(builder, project):
    with pytest.raises(BackendUnavailableError, match=r"unix:///nonexistent.*--workspace ''"):
        await build(builder(docker_host="unix:///nonexistent"), project({"a": ""}))


@live
async def test_a_full_disk_is_a_workspace_error(builder, project, busybox, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", functools.partial(open, "/dev/full", "w+b"))
    with pytest.raises(WorkspaceError, match="No space left"):
        await build(builder(), project({"a": uuid.uuid4().hex}, busybox))


async def test_which_credentials_are_found(docker_config):
    async def sent(image):
        header = await credentials.auth_header(image)
        return json.loads(base64.urlsafe_b64decode(header["X-Registry-Auth"]))

    hub = "https://index.docker.io/v1/"
    docker_config(
        {
            "auths": {hub: {"auth": base64.b64encode(b"me:a:b").decode()}, "bad.io": {"auth": "?"}},
            "credsStore": "empty",
            "credHelpers": {"token.io": "token", "locked.io": "locked", "gone.io": "gone"},
        },
        empty="echo credentials not found in native keychain; exit 1",
        token="""echo '{"Username": "<token>", "Secret": "t"}'""",
        locked="echo the keychain is locked >&2; exit 1",
    )
    assert await sent("team/app:1") == {"username": "me", "password": "a:b", "serveraddress": hub}
    assert await sent("token.io/a") == {"identitytoken": "t", "serveraddress": "token.io"}
    assert await sent("other.io/a") == {"username": "", "password": ""}
    for registry, said in {"locked": "is locked", "gone": "credential-gone", "bad": "malf"}.items():
        with pytest.raises(ConfigError, match=said):
            await sent(f"{registry}.io/a")


@live
async def test_the_patch_holds_the_files_as_they_are_and_is_cached(
    builder, project, tmp_path, busybox, podman
):
    role = project({"app/go.sh": "#!/bin/sh\necho went", "app/.git/x": ""}, busybox)
    project({"é " * 70: uuid.uuid4().hex})
    (tmp_path / "project/app/go.sh").chmod(0o750)
    (tmp_path / "project/app/link").symlink_to("nowhere")
    image, heard = await build(builder(), role)
    assert steps(heard) == {"building"}
    assert heard[-1][1] == heard[-1][2] > 1
    script = "app/go.sh; stat -c %a app/go.sh; readlink app/link; ls -A app; echo é* Docker*"
    seen = podman("run", "--rm", "--network=none", image, "sh", "-c", script)
    assert seen.split("\n") == [
        "went",
        "750",
        "nowhere",
        "go.sh",
        "link",
        "é " * 70 + " Docker*",
        "",
    ]
    assert await build(builder(), role) == (image, [])


@pytest.mark.service("podman", "dockerd")
@pytest.mark.parametrize("daemon", ["podman", "dockerd"])
async def test_the_copy_spares_the_system_and_belongs_to_the_images_user(
    request, daemon, builder, project, busybox, tmp_path
):
    command, base = request.getfixturevalue(daemon), f"localhost/base:{uuid.uuid4().hex}"
    steps = "ln -s usr/bin /sbin && echo me:x:1000:100::/:/bin/sh >>/etc/passwd"
    project({"Dockerfile": f"FROM {busybox}\nRUN {steps}\nUSER me\n"}, name="base")
    command("build", "-q", "--network=none", "-t", base, str(tmp_path / "base"))
    for name, folder in {
        "sbin": "/asyncjobx-workspace",
        "dev": "/asyncjobx-workspace",
        "tmp": "/",
    }.items():
        role = project({f"{name}/x": "read"}, base, name)
        (tmp_path / name / name / "x").chmod(0o600)
        image, _ = await build(builder(), role)
        script = f"pwd; cat {name}/x; echo; readlink /sbin; stat -c %a /tmp; touch {name}/new"
        script += "; [ $PWD = / ] || touch new"
        seen = command("run", "--rm", "--network=none", image, "sh", "-ec", script)
        assert seen.split() == [folder, "read", "usr/bin", "1777"]


@live
async def test_an_edit_in_the_second_of_the_build_shows_as_a_change(
    builder, project, busybox, podman, monkeypatch
):
    now, name = int(time.time()) - 3600, uuid.uuid4().hex  # the daemon's clock is behind ours
    monkeypatch.setattr(Daemon, "now", lambda _: now)
    image, _ = await build(builder(), project({"edited": "old\n", name: ""}, busybox))
    script = f"stat -c %Y edited; echo new >edited; touch -d @{now} edited"
    built = podman("run", "--name", name, "--network=none", image, "sh", "-c", script)
    changes = podman("diff", name)
    podman("rm", name)
    assert int(built) < now
    assert "/edited" in changes


@live
async def test_own_dockerfile_and_a_base_whose_tag_has_moved(builder, project, busybox, podman):
    base = f"localhost/moving:{uuid.uuid4().hex}"
    dockerfile = "ARG IMAGE\nFROM $IMAGE\nWORKDIR /w\nCOPY . .\nRUN ls /usr/bin > made\n"
    role = project({"Dockerfile.torchx": dockerfile, ".dockerignore": "Docker*"}, base)
    for source, has_python in (busybox, False), (os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"], True):
        podman("tag", source, base)
        image, heard = await build(builder(quiet=True), role)
        made = podman("run", "--rm", "--network=none", image, "cat", "made")
        assert ("python3" in made, heard) == (has_python, [])


@live
async def test_a_failed_build_gives_its_output(builder, project, busybox):
    role = project({"Dockerfile.torchx": f"FROM {busybox}\nRUN echo $((6*7))nd; exit 3"}, None)
    with pytest.raises(WorkspaceError, match=r"(?s)cannot build.*42nd"):
        await build(builder(), role)


@live
async def test_a_file_that_changes_after_the_plan_makes_no_image(builder, project, busybox, podman):
    one = builder()
    plan = await one.plan(project({"big": "x" * 3_000_000, "z": "old"}, busybox))
    project({"z": "new"})
    with pytest.raises(WorkspaceError, match="z changed"):
        await one.build(plan, print)
    assert plan.digest not in podman("images")


@live
async def test_push_reaches_the_registry(builder, project, busybox):
    registry = os.environ["ASYNCJOBX_TEST_REGISTRY"]
    one = builder(True, image_repo=f"{registry}/team/jobs")
    image, heard = await build(one, project({"a": uuid.uuid4().hex}, busybox))
    assert steps(heard) == {"building", "pushing"}
    with urllib.request.urlopen(f"http://{registry}/v2/team/jobs/tags/list") as reply:
        assert image.rpartition(":")[2] in json.load(reply)["tags"]


@live
async def test_a_pushed_name_never_gets_another_base(builder, project, busybox, podman):
    base = f"localhost/moving:{uuid.uuid4().hex}"
    role, repository = project({"a": ""}, base), f"{os.environ['ASYNCJOBX_TEST_REGISTRY']}/moved"
    podman("tag", busybox, base)
    image, _ = await build(builder(True, image_repo=repository), role)
    podman("rmi", image)  # as on another machine, only the registry has it
    assert "building" not in steps((await build(builder(True, image_repo=repository), role))[1])
    podman("rmi", image)
    podman("tag", os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"], base)
    with pytest.raises(WorkspaceError, match=f"another version of {base}"):
        await build(builder(True, image_repo=repository), role)


def fetch(path):
    accept = "application/vnd.oci.image.manifest.v1+json, "
    accept += "application/vnd.docker.distribution.manifest.v2+json"
    url = f"http://{os.environ['ASYNCJOBX_TEST_REGISTRY']}/v2/{path}"
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Accept": accept})) as reply:
        return reply.read()


@live
async def test_no_secret_is_pushed_and_delete_clears_the_daemon(project, busybox, podman, tmp_path):
    secrets = {".env": "canary", "key": "canary", ".gitignore": "key"}
    role, fake = project({"a": uuid.uuid4().hex, **secrets}, busybox), FakeScheduler()
    role.entrypoint = "true"
    repository = f"{os.environ['ASYNCJOBX_TEST_REGISTRY']}/clean"
    cfg = {"workspace_type": "docker", "image_repo": repository}
    async with Runner({}, tmp_path / "home", [fake]) as runner:
        handle = await runner.submit(AppDef("a", [role]), "fake", cfg, app_id="a")
    tag = fake["a"].submission.app.roles[0].workspace.digest
    assert tag in podman("images")
    async with Runner({}, tmp_path / "home", [fake]) as runner:
        await runner.delete(handle)
    assert tag not in podman("images")
    layer = json.loads(fetch(f"clean/manifests/{tag}"))["layers"][-1]["digest"]
    with tarfile.open(fileobj=io.BytesIO(fetch(f"clean/blobs/{layer}"))) as files:
        assert {file.name for file in files if file.isfile()} == {"a", ".gitignore"}


@live
async def test_a_home_removes_only_its_own_images(project, busybox, podman, tmp_path):
    role, fake = project({"a": uuid.uuid4().hex}, busybox), FakeScheduler(remote=False)
    role.entrypoint = "true"
    app, cfg = AppDef("a", [role]), {"workspace_type": "docker"}
    async with Runner({}, tmp_path / "1", [fake]) as one, Runner({}, tmp_path / "2", [fake]) as two:
        handles = [await runner.submit(app, "fake", cfg) for runner in (one, two)]
        images = [job.submission.app.roles[0].image for job in fake.jobs.values()]
        for runner, handle, left in zip((one, two), handles, ([images[1]], []), strict=True):
            await runner.delete(handle)
            listed = podman("images", "--format", "{{.Repository}}:{{.Tag}}")
            assert [image for image in images if image in listed] == left


@pytest.fixture
def private_registry(tmp_path, control):
    """Takes the open registry's address, the only one that Podman reaches without TLS."""
    address = os.environ["ASYNCJOBX_TEST_REGISTRY"]
    (tmp_path / "htpasswd").write_bytes(b"me:" + bcrypt.hashpw(b"p?>>~:w", bcrypt.gensalt(4)))
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path / "data")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}},
    }
    (tmp_path / "registry.yml").write_text(json.dumps(config))
    control("stop", "registry")
    command = ["docker-registry", "serve", tmp_path / "registry.yml"]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        host, port = address.split(":")
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((host, int(port))) == 0:
                    break
            assert server.poll() is None
            time.sleep(0.05)
        yield address
    finally:
        server.kill()
        server.wait()
        control("start", "registry")


@live
async def test_stored_credentials_and_helpers_open_a_private_registry(
    builder, project, busybox, podman, private_registry, docker_config
):
    host, role = private_registry, project({"a": uuid.uuid4().hex}, busybox)
    wrong = {host: {"auth": base64.b64encode(b"me:wrong").decode()}}
    right = {f"http://{host}/v2/": {"auth": base64.b64encode(b"me:p?>>~:w").decode()}}
    login = json.dumps({"Username": "me", "Secret": "p?>>~:w"})
    helper = f"""[ "$1 $(cat)" = "get {host}" ] && echo '{login}'"""
    for config in {}, {"auths": wrong}:
        docker_config(config)
        with pytest.raises(WorkspaceError, match=r"(?s)cannot push.*auth"):
            await build(builder(True, image_repo=f"{host}/refused"), role)
    for name, config in {
        "auths": {"auths": right},
        "store": {"auths": wrong, "credsStore": "good"},
        "helper": {"credsStore": "absent", "credHelpers": {host: "good"}},
    }.items():
        docker_config(config, good=helper)
        image, heard = await build(builder(True, image_repo=f"{host}/{name}"), role)
        assert "pushing" in steps(heard)

    podman("untag", image, image)
    _, heard = await build(builder(), project({"b": ""}, image, "on-private"))
    assert steps(heard) == {"pulling", "building"}


@pytest.mark.service("podman", "dockerd")
@pytest.mark.parametrize("daemon", ["podman", "dockerd"])
async def test_an_image_that_lost_its_name_is_removed_too(
    request, daemon, builder, project, busybox, tmp_path
):
    command = request.getfixturevalue(daemon)
    base, one = f"localhost/base:{uuid.uuid4().hex}", builder(home=tmp_path / "home")
    plan, made = await one.plan(project({"code": base}, image=base)), set()
    # A changed base gives the name to a new image, as the later of two builds at once does.
    for version in busybox, os.environ["ASYNCJOBX_TEST_PYTHON_IMAGE"]:
        command("tag", version, base)
        await one.build(plan, lambda *_: None)
        made |= set(command("images", "-q", "--no-trunc", plan.image).split())
    assert len(made & set(command("images", "-aq", "--no-trunc").split())) == 2
    await one.remove(plan)
    assert not made & set(command("images", "-aq", "--no-trunc").split())
    command("rmi", base)


@pytest.mark.service("podman", "dockerd")
@pytest.mark.parametrize("daemon", ["podman", "dockerd"])
async def test_a_users_commit_of_a_container_is_not_removed(
    request, daemon, builder, project, busybox, tmp_path
):
    command, one = request.getfixturevalue(daemon), builder(home=tmp_path / "home")
    plan = await one.plan(project({"code": uuid.uuid4().hex}, image=busybox))
    await one.build(plan, lambda *_: None)
    container = command("create", "--network", "none", plan.image, "true").strip()
    saved = command("commit", container).split()[-1]  # it has no name, and inherits the labels
    command("rm", container)
    await one.remove(plan)
    assert saved in command("images", "-aq", "--no-trunc")
    command("rmi", saved)
