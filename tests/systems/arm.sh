#!/usr/bin/env bash
# Runs a command where aarch64 programs start, under qemu-user. It needs Linux 6.7 or later, and root.
#   arm.sh QEMU FOLDER COMMAND...   FOLDER holds Debian's arm64 packages, which hide this system's
# Namespaces keep both to that command. Its children are emulated too, as PoCL's linker must be.
set -euo pipefail
qemu=$(realpath "$1") folder=$(realpath "$2")
shift 2

# The first 20 bytes of an ELF file for aarch64, and a mask that skips its ABI and its type.
magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xb7\x00'
mask='\xff\xff\xff\xff\xff\xff\xff\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff'
export OCL_ICD_VENDORS=$folder/etc/OpenCL/vendors QEMU_CPU=${QEMU_CPU:-cortex-a76}
unset OCL_ICD_FILENAMES
exec unshare --user --map-root-user --mount bash -ec '
    mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    printf %s "$1" >/proc/sys/fs/binfmt_misc/register
    mount -t overlay -o "lowerdir=$0/usr:/usr" overlay /usr
    exec "${@:2}"' "$folder" ":aarch64:M::$magic:$mask:$qemu:F" "$@"
