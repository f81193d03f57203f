"""scripts/launch/slurm.sh under a real Slurm. The two parts of its job cannot share a node, so there are two,
each in namespaces that are joined to nothing else. It needs root, and Debian's slurmctld, slurmd and
slurm-client."""

import json
import os
import re
import subprocess

import pytest
from support.hosts import Processes, wait_until
from support.programs import BUILD, ROOT
from support.runs import Job, assert_identical, narrow_model

pytestmark = pytest.mark.skipif(not os.environ.get("VLTUNE_SLURM"), reason="VLTUNE_SLURM=1 runs it")

CONFIGURATION = """
ClusterName=test
SlurmctldHost=gpu1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5  # which a requeued job waits out
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
NodeName=gpu1,cpu1 CPUs=4
PartitionName=gpu Nodes=gpu1
PartitionName=cpu Nodes=cpu1
"""
START = """cd {folder}
mkdir gpu1 cpu1
printf '127.0.0.1 localhost\\n10.78.0.1 gpu1\\n10.78.0.2 cpu1\\n' > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs run /run
ip netns add cpu1
ip link add cable type veth peer name cable netns cpu1
join='hostname $0; ip link set lo up; ip address add $1/24 dev cable; ip link set cable up'
sh -ec "$join; slurmctld; slurmd" gpu1 10.78.0.1
nsenter --net=/run/netns/cpu1 unshare --uts sh -ec "$join; slurmd" cpu1 10.78.0.2
echo
exec cat"""


@pytest.fixture
def slurm(tmp_path):
    """Runs a command on the cluster, and returns its output."""
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(folder=tmp_path))
    variables = [f"SLURM_CONF={tmp_path}/slurm.conf", f"PATH={BUILD}/bin:{os.environ['PATH']}"]
    variables += [f"VLTUNE_KEYS={tmp_path}/keys"]
    with Processes() as processes:
        alone = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        cluster = processes.start([*alone, "env", *variables, "sh", "-ec", START.format(folder=tmp_path)])
        assert cluster.stdout.readline(), cluster.log
        enter = ["nsenter", f"--target={cluster.children()[0]}", "--net", "--uts", "--pid", "--mount"]

        def run(*words):
            return subprocess.check_output([*enter, "env", *variables, *map(str, words)], text=True).strip()

        yield run


def test_a_job_saves_at_the_signal_requeues_itself_and_ends_as_an_unbroken_run(slurm, tmp_path):
    script = (ROOT / "scripts/launch/slurm.sh").read_text()
    for partition, tasks, cpus in (("gpu", 2, 2), ("cpu", 1, 3)):
        sizes = f"--nodes=1 --ntasks-per-node={tasks} --cpus-per-task={cpus}"
        script = re.sub(f"(?<=--partition={partition} ).*", sizes, script)
    (tmp_path / "slurm.sh").write_text(script)
    model = narrow_model(tmp_path / "model")
    flags = dict(model_name_or_path=model, max_steps=400, per_device_train_batch_size=1)
    job = Job(tmp_path / "out", **flags, upload_to=tmp_path / "far")
    (tmp_path / "run.yaml").write_text(json.dumps(job.flags, default=str))
    log = tmp_path / "job.log"
    options = ["--parsable", f"--output={log}", f"--chdir={tmp_path}"]
    number = slurm("sbatch", *options, tmp_path / "slurm.sh", tmp_path / "run.yaml")

    wait_until(job.logged, 60)
    steps = slurm("scontrol", "--oneliner", "show", "steps")
    assert dict(re.findall(r"CPUs=(\d+) Tasks=\d+ Name=(vltune-\w+)", steps)) == {
        "4": "vltune-train",
        "3": "vltune-prep",
    }
    slurm("scancel", "--signal=USR1", number)
    wait_until(lambda: "Resuming from" in log.read_text(), 400)
    (saved,) = re.findall(r"step (\d+) is saved", log.read_text())
    assert (tmp_path / f"far/checkpoint-{saved}/trainer_state.json").exists()
    wait_until(lambda: (tmp_path / "far/model.safetensors").exists(), 120)
    wait_until(lambda: not slurm("squeue", "--noheader"), 60)
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", f"{number}+0")
    assert_identical(job.weights(), Job(tmp_path / "unbroken", **flags).run_ranks(2).weights())
