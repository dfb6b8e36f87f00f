"""What Quire makes of Slurm's options: a job's cost, a refusal, and a command's call of `srun`."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire.core.errors import UsageError
from quire.dispatch.transports._slurm_allocation import SlurmAllocation
from quire.dispatch.transports._slurm_options import describe_request, option_words, parse_options
from quire.dispatch.transports.slurm import SlurmTransport
from quire.settings.schema import Node, Slurm
from quire.worker.steps.relay import renumber_gpus


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("LD_PRELOAD", "the-worker's")
    job = SlurmAllocation(Path("srun"), ["a", "b"], ["c"], {})
    return lambda line, **env: job.plan_step(line.split(), "/p", env)


@pytest.mark.parametrize(
    ("args", "core_hours"),
    [
        ("", 2),
        ("--qos debug -A lab --mem=4G -w a", 2),
        ("--ntasks-per-node=64", 128),
        ("--ntasks-per-node 64 -c2 -N 1-4", 512),
        ("-n8 -t 2:00:00", 16),
        ("--time=0:01", 2 / 60),
        ("--exclusive", None),
        ("--exclus", None),
        ("--ntasks-per-socket=4", None),
        ("--cpus-per-gpu=8", None),
        ("--array=1-100", None),
        ("-w a,b,c", None),
        ("--nodes=1k", None),
        ("--time=UNLIMITED", None),
    ],
)
def test_no_option_makes_a_job_look_cheaper_than_it_is(args, core_hours):
    request = describe_request(Slurm(nodes=2, time=60, args=args.split()))
    assert request.core_hours == core_hours
    assert request.resources.endswith(args)


@pytest.mark.parametrize(
    ("reason", "setting"),
    [
        ("Invalid partition name specified", "slurm.partition"),
        ("Invalid account or account/partition combination specified", "slurm.account"),
        ("Requested time limit is invalid (missing or exceeds some limit)", "slurm.time"),
        ("More processors requested than permitted", "slurm.nodes"),
        ("Invalid qos specification", "slurm.args"),
    ],
)
def test_a_refusal_names_the_setting(reason, setting):
    transport = SlurmTransport(Node("hpc", slurm=Slurm()), None, None)
    outcome, why = transport.explain_exit(f"srun: error: Unable to allocate resources: {reason}")
    assert outcome == "spawn_failed"
    assert f"{reason}. Change {setting}" in why


@pytest.mark.parametrize("tasks", ["a: task 0", "n[01-02]: tasks 0-3,6"])
def test_slurms_report_of_an_exit_is_no_part_of_a_scripts_errors(tasks):
    own, report = "cat: x: No such file\n", f"srun: error: {tasks}: Exited with exit code 2\n"
    transport = SlurmTransport(Node("hpc", slurm=Slurm()), None, None)
    assert transport.script_errors(own + report) == transport.script_errors(report + own) == own


@pytest.mark.parametrize(
    ("limit", "setting"),
    [("QOSMaxSubmitJobPerUserLimit", "maxWorkers"), ("AssocMaxCpuPerJobLimit", "slurm.nodes")],
)
def test_the_name_of_a_limit_outweighs_the_list_of_all_limits(limit, setting):
    said = (
        f"srun: error: {limit}\nsrun: error: Unable to allocate resources: Job violates "
        "accounting/QOS policy (job submit limit, user's size and/or time limits)"
    )
    _, why = SlurmTransport(Node("hpc", slurm=Slurm()), None, None).explain_exit(said)
    assert f"Change {setting}" in why


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--jobid=8 app", "--jobid cannot be used"),
        ("--job 8 app", "--job cannot be used"),
        ("-lo out app", "--output cannot be used"),
        ("--task-prolog=x app", "Run that program in the command"),
        ("--multi-prog conf", r"\$SLURM_PROCID"),
        ("--bcast app", "--bcast cannot"),
        ("--container=x app", "--container cannot"),
        ("--some-spank-option=1 app", "--some-spank-option cannot"),
        ("-Z -w a app", "--no-allocate cannot"),
        ("-w ./file app", "by name"),
        ("-i file app", "Redirect the input"),
        ("--mpi=../x app", "--mpi=list"),
        ("-n1 app : -n1 other", "joined by"),
        ("-n1", "No program"),
    ],
)
def test_what_could_leave_the_job_or_the_sandbox_is_refused(plan, line, said):
    with pytest.raises(UsageError, match=said):
        plan(line)


def test_the_real_srun_gets_checked_options_and_none_of_the_commands_variables(plan):
    env = {"SLURM_MPI_TYPE": "pmi2", "SLURM_TASK_PROLOG": "x", "LD_PRELOAD": "y"}
    step = plan("-lK -n 4 -p other -x b --cpu_bind=cores -D sub ./app --output=mine", **env)
    assert " ".join(step.launch.argv) == (
        "srun --mpi=pmi2 --label --kill-on-bad-exit --ntasks=4 --exclude=c,b --cpu-bind=cores "
        "--job-name=app --jobid=7 --chdir=/ --export=ALL --"
    )
    assert (step.argv, step.cwd, step.env) == (["./app", "--output=mine"], "/p/sub", env)
    assert set(step.launch.env.values()) == {None}
    assert os.environ.keys() - step.launch.env.keys() >= {"SLURM_JOB_ID", "PATH"}
    assert "LD_PRELOAD" in step.launch.env
    assert plan("--export=A,B=2 app", A="1", C="3").env == {"A": "1", "B": "2"}


WORDS = "-n -n2 -lu -K -K1 --exact --mem --mem=1 -w a 2 app -- -"


@given(st.lists(st.sampled_from(WORDS.split())))
def test_options_mean_the_same_when_written_out(words):
    options, rest = parse_options(words)
    assert parse_options([*option_words(options.items()), "--", *rest]) == (options, rest)


@pytest.mark.parametrize(
    ("visible", "of_task", "expected"),
    [("0", [5], "2"), ("0,1", [3, 5], "1,2"), ("1", [1, 3, 5], "1"), ("GPU-1f", [5], "GPU-1f")],
)
def test_a_task_keeps_its_own_gpu(visible, of_task, expected):
    assert renumber_gpus(visible, of_task, [1, 3, 5]) == expected
