#!/usr/bin/env bash
# Trainers on GPU nodes and prep hosts on CPU nodes, as one heterogeneous job:
#   sbatch scripts/launch/slurm.sh run.yaml
# run.yaml holds the flags of both programs. It, the data, the keys and output_dir must be on a shared file system.
# Set the partitions and sizes below for your cluster. Ten minutes before the time limit the trainers save, and the
# job queues itself again.
#SBATCH --job-name=vltune --time=24:00:00 --signal=USR1@600 --requeue --open-mode=append
#SBATCH --partition=gpu --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=4 --mem=0
#SBATCH hetjob
#SBATCH --partition=cpu --nodes=2 --ntasks-per-node=1 --cpus-per-task=32 --mem=64G
set -euo pipefail

config=${1:?name the YAML file with the flags of the run}
keys=${VLTUNE_KEYS:-$HOME/.config/vltune/keys}
port=$((20000 + SLURM_JOB_ID % 10000))
saved_and_stopped=75

[[ -e $keys/server.secret ]] || vltune-prep keygen --output_dir "$keys"

# Slurm 22.05 and 23.02 do not pass --cpus-per-task on from the job to its steps.
srun --het-group=1 --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_1" \
    vltune-prep serve --config "$config" --bind "tcp://0.0.0.0:$port" --keys "$keys" &
hosts_step=$!
trap 'kill "$hosts_step" 2>/dev/null || true' EXIT

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1" | sed "s/\$/:$port/" | paste -sd,)
status=0
# A frozen rank would hold the nodes after the others have ended.
srun --het-group=0 --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_0" --wait=300 \
    vltune-train --config "$config" --prep "$hosts" --keys "$keys" || status=$?

if ((status == saved_and_stopped)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
