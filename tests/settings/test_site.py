"""A site's rules."""

import json
import shutil

import pytest
from support.folders import FIXTURES
from support.lab import open_lab
from support.laptop import apart, slurm_node, ssh_node, work_from_laptop
from support.programs import need_namespaces
from support.rig import need, wait_for
from support.server import calls, says

from quire.core.errors import UsageError
from quire.settings.schema import SandboxSettings
from quire.settings.site import Site

SAMPLE = (FIXTURES / "site-v1.yaml").read_bytes()
WITH_RULES = 'cp -a /etc "$0"; mkdir "$0/quire"; cp "$1" "$0/quire"; mount --bind "$0" /etc; shift'
LOOKER = "---\ndescription: Looks things up.\ntools: [web_fetch]\n---\nLook it up.\n"


def allows(site, place):
    try:
        site.require_target("t", place)
    except UsageError as error:
        return "help@hpc.example.org" not in str(error)
    return True


@pytest.mark.parametrize(
    ("place", "is_allowed"),
    [
        ("https://gpu1.hpc.example.org/v1", True),
        ("GPU1.hpc.example.org:8000", True),
        ("http://localhost:8080", True),
        ("embedded", True),
        ("http://localhost:8081", False),
        ("https://api.example.com", False),
        ("https://gpu1.hpc.example.org@example.com", False),
        ("https://example.com/.hpc.example.org", False),
        ("https://example.com#.hpc.example.org", False),
        ("https://gpu1.hpc.example.org.example.com", False),
        ("bedrock", False),
        ("http://[", False),
    ],
)
def test_which_targets_are_allowed(place, is_allowed):
    assert allows(Site([("a", SAMPLE)]), place) == is_allowed


@pytest.mark.parametrize(
    ("host", "is_allowed"),
    [
        ("pypi.org", True),
        ("a.hpc.example.org", True),
        ("*.hpc.example.org", True),
        ("pypi.org:22", False),
        ("*.example.org", False),
    ],
)
def test_which_hosts_are_allowed(host, is_allowed):
    assert (Site([("a", SAMPLE)]).host_refusal(host) is None) == is_allowed


def test_every_file_must_hold():
    site = Site([("a", SAMPLE), ("b", b"partitions: [gpu, big]\nsandbox: landlock")])
    site.require_partitions(["gpu"])
    for asked in ([], ["debug"], ["gpu", "big"]):
        with pytest.raises(UsageError, match="only the partitions"):
            site.require_partitions(asked)
    assert site.bind_sandbox(SandboxSettings("off", network=True)) == SandboxSettings("bubblewrap")


def test_a_file_as_people_save_it_means_the_same():
    typed = b"\xef\xbb\xbf\r\n" + SAMPLE.replace(b"\n", b"\r\n").replace(b"maxJobs", b"maxjobs")
    assert Site([("a", typed)]).rules == Site([("a", SAMPLE)]).rules


@pytest.mark.parametrize(
    "text",
    [
        b"maxJob: 2",
        b"version: 2",
        b"hosts: [a.org]",
        b"targets: ['http://a/b']",
        b"a: [",
        b"sandbox: off",
    ],
)
def test_a_faulty_file_is_never_passed_over(text):
    with pytest.raises(UsageError, match=r"cannot be used\. /etc/quire/x.*administrator"):
        Site([("/etc/quire/x.yaml", text)])


@pytest.fixture
def under_rules(rig, tmp_path_factory):
    """Return a function that gives the rig's Quire an `/etc/quire` with these rules."""
    need("bwrap")
    need_namespaces("unshare", "-m", "true")
    folder = tmp_path_factory.mktemp("site")

    def use(text):
        (rules := folder / "site.yaml").write_text(text)
        script = f'rm -rf "$0"; {WITH_RULES}; exec "$@"'
        rig.launcher = ["unshare", "-m", "sh", "-ec", script, str(folder / "etc"), str(rules)]

    yield use
    shutil.rmtree(folder)


@pytest.mark.system
def test_no_setting_and_no_approval_loosens_the_sandbox(rig, under_rules):
    under_rules("sandbox: bubblewrap\nhosts: [pypi.org]")
    (rig.home / "config/safety.yaml").write_text("allowOutside: [touch]")
    server = rig.serve(
        calls("bash", command="touch a", options={"unsandboxed": True}),
        calls("bash", command="true", options={"hosts": ["example.org"]}),
        calls("bash", command="cat /proc/1/comm"),
        says("Done."),
        sandbox={"backend": "off", "network": True},
    )
    said = rig.quire("run", "--autonomy", "full-auto", "Go.").stderr
    outside, host, inside = (m["content"] for m in server.last.messages if m["role"] == "tool")
    assert "/etc/quire/site.yaml, ask for a sandbox for every command" in outside
    assert "only the hosts pypi.org, and not example.org" in host
    assert inside.startswith("bwrap")
    assert "`sandbox.backend` has no effect" in said
    assert "web_fetch" not in str(server.last.body["tools"])


@pytest.mark.system
@pytest.mark.parametrize("rule", ["partitions: [debug]", "maxJobs: 3"])
def test_no_approval_lets_a_command_submit_past_the_limits(rig, under_rules, rule):
    under_rules(rule)
    (rig.home / "config/safety.yaml").write_text("allowOutside: [sbatch, srun, touch]")
    server = rig.serve(
        calls("bash", command="sbatch --version"),
        calls("bash", command="env A=1 srun --version"),
        calls("bash", command="touch a", options={"unsandboxed": True}),
        says("Done."),
    )
    rig.quire("run", "--autonomy", "full-auto", "Go.")
    refused = ["only Quire may submit them" in each for each in server.last.results]
    assert refused == [True, True, False]


@pytest.mark.system
def test_a_target_that_is_not_allowed_gets_no_request(rig, under_rules):
    under_rules("targets: [llm.example.org]")
    server = rig.serve(says("Hello."))
    assert (
        "only the targets llm.example.org, and not `lab`"
        in rig.quire("run", "Go.", expect=2).stderr
    )
    assert not server.requests


@pytest.mark.system
@pytest.mark.xdist_group("ssh")
def test_a_node_s_hosts_bind_the_web_fetch_of_a_worker(rig):
    rig.commit({"a.txt": ""})
    rig.put({".quire/agents/looker.md": LOOKER})
    with open_lab(ssh=True) as lab, apart(rig, lab) as workdir:
        script = [calls("web_fetch", url="http://127.0.0.1:1/"), says("Done.")]
        server = work_from_laptop(rig, lab, [ssh_node(workdir)], scripts={"LOOK": script})
        (rules := lab.folder / "site.yaml").write_bytes(SAMPLE)
        lab.run("sh", "-ec", WITH_RULES, str(lab.folder / "etc"), str(rules), host="b")
        rig.quire("trust")
        rig.quire("run", "--agent", "looker", "--node", "far", "LOOK")
        assert "ask for no use of web_fetch" in server.last.results[0]


@pytest.mark.system
@pytest.mark.xdist_group("slurm")
def test_a_cluster_binds_the_jobs_of_a_laptop(rig):
    def job(node):
        return calls("bash", command="sleep 999", background=True, options={"node": node})

    with open_lab(ssh=True, slurm=True) as lab, apart(rig, lab) as workdir:
        nodes = [slurm_node(workdir), slurm_node(workdir, args=["-p", "urgent"]) | {"id": "fast"}]
        nodes.append(slurm_node(workdir) | {"id": "huge"})
        script = [job("fast"), job("huge"), job("hpc"), job("hpc"), job("hpc"), says("Done.")]
        server = work_from_laptop(rig, lab, nodes, script)
        nodes[-1]["slurm"]["memory"] = "999G"
        rig.configure(**json.loads(rig.settings_file.read_text()) | {"fleet": {"nodes": nodes}})
        wait_for(lambda: not lab.jobs)
        (rules := lab.folder / "site.yaml").write_bytes(SAMPLE)
        lab.run("sh", "-ec", WITH_RULES, str(lab.folder / "etc"), str(rules), host="b")
        rig.quire("run", "--autonomy", "full-auto", "Go.")
        other, refused, *_, third = server.last.results
        assert "Slurm refused the job" in refused
        assert "node-b:/etc/quire/site.yaml, ask for only the partitions debug, gpu" in other
        assert "at most 2 of Quire's jobs at once, and you have 2" in third
        assert len(lab.jobs) == 2
