# shellcheck shell=bash
# Which of the host's folders a run needs in its container. By Enroot's defaults the image is read-only, the home folder
# is not mounted, and /tmp is in memory. Each folder is mounted at its own path.

# Prints the folders that a run writes to, one a line, given its output folder and its settings.
writable_folders() {
  local output=$1 cache=${XDG_CACHE_HOME:-$HOME/.cache} variable setting
  local hub_home=${HF_HOME:-$cache/huggingface}
  shift
  {
    printf '%s\n' "$output" "${TMPDIR:-/tmp}" "$cache/megarlhf" "$hub_home"
    for variable in HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_XET_CACHE HF_ASSETS_CACHE XDG_CACHE_HOME TRITON_HOME \
      TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR CUDA_CACHE_PATH PIP_CACHE_DIR MPLCONFIGDIR \
      WANDB_DIR WANDB_CACHE_DIR WANDB_DATA_DIR; do
      if [[ ${!variable:-} ]]; then echo "${!variable}"; fi
    done
    for setting in "$@"; do
      if [[ $setting =~ ^\+*data\.cache_dir= && $setting != *=null ]]; then path_in "$setting"; fi
    done
  } | while read -r path; do realpath --canonicalize-missing --no-symlinks -- "${path/#\~/$HOME}"; done
}

# Prints the existing paths that a run may use, one a line: the home folder, with its credentials and the libraries'
# default caches, and whatever the settings name. For a file it prints the folder, which has the images of a data file
# and the imports of a reward function.
existing_paths() {
  local hub_home=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface} word path
  {
    printf '%s\n' "$HOME" "$HOME"/{.cache,.config,.triton,.nv} "$hub_home"/{hub,xet} "${HF_TOKEN_PATH:-$hub_home/token}"
    for word in "$@"; do tr "[],'\"" '\n' <<< "${word#*=}"; done
  } | while read -r path; do
    path=${path/#\~/$HOME}
    if [[ $path == *.py:* ]]; then path=${path%:*}; fi
    if [[ ! -e $path ]]; then continue; fi
    path=$(realpath --no-symlinks -- "$path")
    echo "$path"
    if [[ -f $path && $path == /*/*/* ]]; then echo "${path%/*}"; fi  # but never a folder such as /opt, over the image's
  done
}

# Prints the value of --container-mounts for the absolute paths on its input, one a line.
container_mounts() {
  local path parent mounted=() mounts=''
  while read -r path; do
    for parent in "${mounted[@]}"; do
      if [[ $path == "$parent"/* ]]; then continue 2; fi
    done
    if [[ $path == *[[:space:],:]* ]]; then
      echo "megarlhf: error: Pyxis cannot mount '$path', whose name has a space, a comma or a colon. Rename it." >&2
      return 1
    fi
    mounted+=("$path")
    mounts+=${mounts:+,}$path:$path
  done < <(while read -r path; do follow_links "$path"; done | grep -vx / | LC_ALL=C sort --unique)
  echo "$mounts"
}

# Prints a path, and what it becomes as each symbolic link in it is followed. A link from the home folder to a scratch
# disk works in the container only if the place that it names is mounted too.
follow_links() {
  local path=$1 depth=${2:-0} parent='' rest=${1#/}/ target
  echo "$path"
  while [[ $rest ]] && ((depth < 40)); do
    if [[ -L $parent/${rest%%/*} ]]; then
      target=$(readlink -- "$parent/${rest%%/*}")
      if [[ $target != /* ]]; then target=$parent/$target; fi
      follow_links "$(realpath --canonicalize-missing --no-symlinks -- "$target/${rest#*/}")" $((depth + 1))
      return
    fi
    parent+=/${rest%%/*}
    rest=${rest#*/}
  done
}
