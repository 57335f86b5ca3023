#!/usr/bin/env bash
# In NVIDIA's PyTorch container, through Pyxis. That brings Transformer Engine and Apex. Never run in the real one.
#   IMAGE=nvcr.io#nvidia/pytorch:YY.MM-py3 sbatch --nodes=4 launch/slurm/container.sbatch +experiment=qwen7b
#SBATCH --job-name=megarlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@1200  # seconds before the limit: enough for a step, a validation and a save, plus a minute
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# SLURM runs a copy of this file, so the original's folder comes from the job's record.
script=$(scontrol show job "$SLURM_JOB_ID" | grep -m1 -oP '^\s*Command=\K.*?\.sbatch(?= |$)')
# shellcheck source=launch/slurm/job.sh
source "$(dirname "$script")/job.sh"
# shellcheck source=launch/slurm/mounts.sh
source "$checkout/launch/slurm/mounts.sh"

image=${IMAGE:?Set IMAGE to a release with PyTorch 2.11 or later, or to its .sqsh file}
if [[ -f $image ]]; then image=$(realpath -- "$image"); fi  # Pyxis would look a bare file name up in a registry
venv=$(realpath --canonicalize-missing --no-symlinks -- "${VENV:-$checkout/.venv-container}")

# A mount's source must exist on every node, and some of these folders may be on a node's own disk.
mapfile -t writable < <(writable_folders "$(output_folder "$@")" "$@")
mounts=$({ printf '%s\n' "$checkout" "$PWD" "$venv" "${writable[@]}"; existing_paths "$@"; } | container_mounts)
srun --ntasks-per-node=1 mkdir -p "$venv" "${writable[@]}"

# What follows the options starts each command. Enroot may have moved HOME to /root, where the caches are not mounted.
# NVIDIA's images turn TF32 on, which would round fp32 runs and every mixture's router.
srun_options=(
  --container-image="$image"
  --container-mounts="$mounts${MOUNTS:+,$MOUNTS}"
  --container-workdir="$PWD"
  env HOME="$HOME" PYTHONNOUSERSITE=1 TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=0
)

if [[ ! -e $venv/.installed ]]; then
  srun --nodes=1 --ntasks=1 "${srun_options[@]}" python3 "$checkout/launch/slurm/set_up_container.py" "$venv" \
    --image="$image" --hide="${HIDE_MODULES:-}"
fi
if [[ -s $venv/.installed && $(< "$venv/.installed") != "$image" ]]; then
  echo "megarlhf: error: $venv was set up in $(< "$venv/.installed"). Remove it, or choose another VENV." >&2
  exit 2
fi

PYTHON=$venv/bin/python train "$@"
