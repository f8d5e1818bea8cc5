#!/bin/bash
# Training under Slurm. It resumes after pre-emption, and requeues itself before the time limit:
#   sbatch --nodes 1 recipes/slurm.sh --config recipes/wmt14-en-de.toml --src … --tgt … --out RUN
# Each task is one rank. torchrun is not used, because it kills its workers 30 s after a signal
# (--shutdown-timeout), and hides their exit code. Tested only with a mock of Slurm, on CPUs.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Pre-emption sends SIGTERM to this script too, which must outlive the ranks while they save.
# Without a grace time, the run resumes from its last checkpoint (training.save_minutes).
trap : TERM
srun bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    exec python -m srcmtm train "$@"' srcmtm "$@"
exit_code=$?

# 75 means saved and unfinished. To end the job instead, use scancel --signal=KILL.
if ((exit_code == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $exit_code
