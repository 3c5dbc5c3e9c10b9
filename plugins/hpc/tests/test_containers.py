"""Container runtimes: a real Apptainer on Slurm, and the image names that pyxis gets."""

import json
import os
import shlex
import signal
import tarfile

import pytest
from asyncjobx_hpc.scripts import containers

from asyncjobx import BindMount, Checkpoint, Role, UnsupportedError
from asyncjobx.testing import SchedulerConformance, Subject


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("ubuntu:24.04", "ubuntu:24.04"),
        ("pytorch/pytorch", "pytorch/pytorch"),
        ("docker.io/pytorch/pytorch:2", "registry-1.docker.io#pytorch/pytorch:2"),
        ("index.docker.io/ubuntu", "registry-1.docker.io#library/ubuntu"),
        ("docker://nvcr.io/team/app:1", "docker://nvcr.io#team/app:1"),
        ("localhost:5000/app", "localhost:5000#app"),
        ("nvcr.io#team/app", "nvcr.io#team/app"),
        ("/images/v1.2/app.sqsh", "/images/v1.2/app.sqsh"),
    ],
)
def test_pyxis_gets_enroots_spelling(image, expected):
    flag = containers.pyxis(Role("main", image), [])[0]
    assert shlex.split(flag) == [f"--container-image={expected}"]


@pytest.mark.parametrize("image", ["app.sif", "docker-archive:app.tar", "oci-archive:app.tar"])
def test_an_image_file_needs_its_full_path(image):
    with pytest.raises(UnsupportedError, match="full path"):
        containers.apptainer(Role("main", image), [])


@pytest.mark.parametrize(
    ("image", "expected"),
    [("docker:27", "docker://docker:27"), ("docker-daemon:app:1", "docker-daemon:app:1")],
)
def test_only_a_registrys_image_gets_a_prefix(image, expected):
    assert containers.apptainer(Role("main", image), [])[-2] == expected


@pytest.fixture
def archive(tmp_path):
    """The busybox image with `WORKDIR /usr`."""
    folder, path = tmp_path / "image", tmp_path / "my image.tar"
    with tarfile.open(os.environ["ASYNCJOBX_TEST_APPTAINER_ARCHIVE"]) as tar:
        folder.mkdir()
        for name in tar.getnames():
            (folder / name).write_bytes(tar.extractfile(name).read())
    config = json.loads((folder / "config.json").read_text())
    config["config"]["WorkingDir"] = "/usr"
    (folder / "config.json").write_text(json.dumps(config))
    with tarfile.open(path, "w") as tar:
        for file in folder.iterdir():
            tar.add(file, file.name)
    return f"docker-archive:{path}"


@pytest.mark.service("slurm", "apptainer")
@pytest.mark.parametrize("kind", ["archive", "sif", "flag", "no workdir"])
async def test_a_role_starts_in_its_images_workdir(
    bench_for, local_cfg, lab, archive, tmp_path, job_dir, kind
):
    image = os.environ["ASYNCJOBX_TEST_APPTAINER_IMAGE"] if kind == "no workdir" else archive
    if kind == "sif":
        await lab.run("apptainer", "build", image := str(tmp_path / "my image.sif"), archive)
    flags = ["--pwd=/etc"] if kind == "flag" else []
    bench = await bench_for("slurm", local_cfg, container="apptainer", container_flags=flags)
    mounts = [BindMount(str(tmp_path / "image"), "/in", read_only=True)]
    app = bench.app('echo in "$PWD"; echo sees $(ls /in/*.tar)', image=image, mounts=mounts)
    outcome = await bench.run(app, app_id="boxed")
    expected = {"flag": "/etc", "no workdir": str(job_dir / "slurm/boxed")}.get(kind, "/usr")
    assert outcome.said("in") == [expected], outcome
    assert outcome.said("sees") == ["/in/layer.tar"]


async def test_a_checkpoint_signal_waits_for_its_container(bench_for, local_cfg, lsf, shims):
    """The signal is ordered during the start, when this stand-in drops it, as Apptainer can."""
    order = 'touch "${@: -5:1}/tokens/main@0@send-save"'
    shims.add("apptainer", f'trap : USR1; {order}; sleep 1.5; exec sh "${{@: -6}}"')
    flags = ["--pwd=/"]
    bench = await bench_for("lsf", local_cfg, container="apptainer", container_flags=flags)
    app = bench.app("exec sleep 900", image="/image.sif")
    app.time_limit, app.checkpoint = 900, Checkpoint("USR1")
    status = await bench.wait(await bench.submit(app))
    assert status.roles[0].replicas[0].exit_code == -signal.SIGUSR1


@pytest.mark.service("slurm", "apptainer")
class TestSlurmWithApptainer(SchedulerConformance):
    only = (  # those in which the container plays a part
        "a_changed_workspace_is_an_output",
        "a_failed_replica_stops_the_rest",
        "a_failure_tells_its_cause",
        "a_missing_program_fails_the_app",
        "a_secret_reaches_the_job_alone",
        "arguments_and_env_arrive_byte_for_byte",
        "every_replica_knows_its_place",
        "exec_runs_where_the_replica_does",
        "opening_dev_stderr_loses_no_line",
        "outputs_outlast_delete",
    )

    @pytest.fixture
    def subject(self, local_cfg, lab):
        return Subject(
            "slurm",
            {**local_cfg, "container": "apptainer"},
            image=os.environ["ASYNCJOBX_TEST_APPTAINER_IMAGE"],
            timeout=180,
            interrupt=lambda status: lab.requeue(status.native_id),
        )
