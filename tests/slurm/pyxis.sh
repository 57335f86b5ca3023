#!/usr/bin/env bash
# Stands in for srun with Pyxis, under Enroot's defaults. The "image" is this machine's root, read-only and with nothing
# under $HOST_FOLDER but the mounts. It needs root. $SRUN is the real srun; without it, the command runs here, once.
set -euo pipefail

if [[ $1 == --enter ]]; then  # in a mount namespace of its own
  IFS=, read -ra mounts <<< "$2"
  sources=()
  for mount in "${mounts[@]}"; do sources+=("$(realpath --canonicalize-existing "${mount%%:*}")"); done
  cd /
  mount --rbind / /mnt
  mount -t tmpfs tmpfs "$HOST_FOLDER"
  for index in "${!mounts[@]}"; do
    source=/mnt${sources[index]} target=${mounts[index]#*:}
    if [[ -d $source ]]; then
      mkdir -p "$target"
    elif [[ ! -e $target ]]; then
      install -D /dev/null "$target"
    fi
    mount --rbind "$source" "$target"
  done
  mount -o remount,bind,ro "$HOST_FOLDER"
  mount -o remount,bind,ro /
  cd "$3"
  shift 3
  HOME=/root exec "$@"
fi

options=() mount_list='' workdir=/
while [[ $1 == -* ]]; do
  case $1 in
    --container-mounts=*) mount_list=${1#*=} ;;&
    --container-workdir=*) workdir=${1#*=} ;;&
    --container-*) echo "$1" ;;
    *) options+=("$1") ;;
  esac
  shift
done
if [[ $mount_list ]]; then set -- unshare --mount "$(realpath "$0")" --enter "$mount_list" "$workdir" "$@"; fi
if [[ ${SRUN:-} ]]; then exec "$SRUN" "${options[@]}" "$@"; fi
exec "$@"
