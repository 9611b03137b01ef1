#!/usr/bin/env bash
# usage: tools/check_slurm.sh [BUILD]
# Starts a private Slurm of one node on this machine's loopback, and submits recipes/slurm.sh to it.
# It needs root, the tests' build, and Debian's slurmctld, slurmd, slurm-client, munge and libpmix-dev.
# The GPUs are harmless devices, and tests/nccl stands in for NCCL. The run itself is on CPU ranks.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath "${1:-$root/build}")
here=$(mktemp -d)
chmod 755 "$here"
cd "$here"
daemons=()
trap 'scancel --user=root || true; kill "${daemons[@]}" || true; wait; rm -rf "$here"' EXIT

mkdir state lib
ln -s /dev/null gpu0
ln -s /dev/zero gpu1
echo "Name=gpu File=$here/gpu[0-1] Flags=nvidia_gpu_env" >gres.conf
cat >slurm.conf <<END
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$here/munge
SlurmUser=root
StateSaveLocation=$here/state
SlurmdSpoolDir=$here/spool
SlurmctldPidFile=$here/controller.pid
SlurmdPidFile=$here/node.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
NodeName=$(hostname -s) NodeAddr=127.0.0.1 Port=16818 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
export SLURM_CONF=$here/slurm.conf OMP_NUM_THREADS=1

start() {
  "$@" >>daemons.log 2>&1 &
  daemons+=($!)
}

await() {
  for _ in {1..120}; do
    if eval "$1"; then return; fi
    sleep 0.5
  done
  tail -n 20 ./*.log ./*.out
  echo "never came true: $1" >&2
  exit 1
}

(umask 077 && head -c 128 /dev/urandom >key)
start munged --foreground --force --key-file="$here/key" --socket="$here/munge" --pid-file="$here/munge.pid" \
  --seed-file="$here/seed"
await '[[ -S munge ]]'
start slurmctld -D
start slurmd -D
await 'sinfo -h -o "%D %t" 2>/dev/null | grep -qx "1 idle"'

ln -s "$build/tests/libnccl_stand_in.so" lib/libnccl.so.2
ln -s "$build/tests/libnccl_stand_in.so" lib/libnvidia-ml.so.1
small=(--nodes=1 --ntasks-per-node=2 --gpus-per-node=2)
LD_LIBRARY_PATH=$here/lib QHOST=$build/tests/nccl_rank \
  sbatch -Q "${small[@]}" -o all.out "$root/recipes/slurm.sh"
await 'grep -qsx "NVLink; joined" all.out'
echo "every task sees all GPUs: $(<all.out)"
each=(srun -Q --nodes=1 --ntasks=2 --gpus-per-task=1)
[[ $("${each[@]}" printenv CUDA_VISIBLE_DEVICES | sort | xargs) == "0 1" ]]
LD_LIBRARY_PATH=$here/lib "${each[@]}" "$build/tests/nccl_rank" >each.out
grep -qx "NVLink; joined" each.out
echo "one GPU for each task: $(<each.out)"

submit() {
  SLURM_MPI_TYPE=pmix QHOST=$build/qhost \
    sbatch --parsable "${small[@]}" -o "$1" "$root/recipes/slurm.sh" --device cpu "$root/recipes/sft.lua" \
    rank=4 held_out=4 batch_size=2 out=run "$2"
}
job=$(submit first.out steps=100000)
await '[[ -s run/metrics.jsonl ]]'
scancel --signal=USR1 "$job" # as --signal does before the time is up
await 'grep -q "stopped after step" first.out'
steps=$(grep -c . run/metrics.jsonl)
submit second.out "steps=$((steps + 1))" >/dev/null
await '[[ -s run/summary.json ]]'
grep -h "connected by\|stopped after" first.out
grep "resuming run after step $steps" second.out
