import re

from asyncjobx.cli.launching.grid import trial_key, trials


def test_keys_are_labels_that_depend_on_the_values_alone():
    odd = trials(["x=0.1,0-1,0_1,A,a,é,...,'a,b'," + "long" * 50, "y=-1,1"])
    assert len(odd) == 18
    assert all(re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,19}[a-z0-9])", key) for key in odd)
    assert trials(["a=1", "b=2"]).items() <= trials(["b=3,2", "a=0,1"]).items()
    assert trial_key({"lr": "0.1", "seed": "2"}) == "0-1-2-oj2h77mg"  # stored sweeps rely on it


def test_a_sweep_ends_with_a_table_and_grows_without_repeats(cli, folder):
    what = ["--", "sh", "-c", "echo {n} ${n}{other} | tee -a ran; exit {n}"]
    result = cli("sweep", "--id", "s", "--over", "n=3,0", "--limit", "1", "--log", *what)
    header, failed, succeeded = (line.split() for line in result.out.splitlines())
    assert (result.code, header) == (1, ["n", "STATE", "EXIT", "HANDLE", "CAUSE"])
    assert (failed[:3], failed[-1], succeeded[:3]) == (
        ["3", "FAILED", "3"],
        "3",
        ["0", "SUCCEEDED", "0"],
    )
    assert "/main/0 3 {other}\n" in result.err

    grown = cli("sweep", "--id", "s", "--over", "n=1,0,3", "--json", *what).objects
    assert [(row["values"]["n"], row["exit_code"]) for row in grown] == [
        ("1", 1),
        ("0", 0),
        ("3", 3),
    ]
    assert (folder / "ran").read_text().split()[::2] == ["3", "0", "1"]
    cli("sweep", "--id", "s", "--over", "n=0,3", "--rerun-failed", *what)
    assert (folder / "ran").read_text().split()[::2] == ["3", "0", "1", "3"]


def test_detached_with_an_app_file_and_a_refusal(cli, fake, folder):
    (folder / "a.yaml").write_text("name: a\nroles: [{name: w, entrypoint: x, args: ['{lr}']}]")
    sweep = ["sweep", "-s", "fake", "--id", "s", "--over", "lr=1,2,3", "-d", "--json"]
    assert len(cli(*sweep, "--dryrun", "a.yaml").objects) == 3
    assert "first of 3" in cli(*sweep[:-1], "--dryrun", "a.yaml").out
    fake.refuse_submits()
    result = cli(*sweep, "a.yaml")
    assert (result.code, len(fake.jobs)) == (3, 2)
    assert [row["msg"] for row in result.objects if row["state"] == "ERROR"] == ["quota exceeded"]
    assert cli(*sweep, "a.yaml").code == 0
    assert sorted(job.submission.app.roles[0].args[0] for job in fake.jobs.values()) == list("123")


def test_a_bad_value_starts_nothing(cli, fake):
    result = cli("sweep", "-s", "fake", "--over", "n=1,x", "utils.echo", "--num_replicas", "{n}")
    assert (result.code, fake.jobs) == (2, {})
