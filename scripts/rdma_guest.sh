#!/usr/bin/env bash
# Runs a command in an emulated machine that has two Soft-RoCE devices, rxe0 and rxe1, and gives its exit status.
# The machine has no network card, and sees this one's files read-only. It needs no root.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:/usr/sbin:/sbin"
guest=$PWD/target/rdma-guest

if [ ! -d "$guest/kernel" ]; then
  rm -rf "$guest" && mkdir -p "$guest"
  image=$(apt-cache depends linux-image-amd64 | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')
  (cd "$guest" && apt-get download -qq "$image" && dpkg-deb -x ./*.deb partial && rm ./*.deb)
  depmod -b "$guest/partial" "${image#linux-image-}"
  mv "$guest/partial" "$guest/kernel"
fi
release=$(ls "$guest/kernel/lib/modules")

boot=$(mktemp -d)
trap 'rm -rf "$boot"' EXIT
mkdir -p "$boot/disk/"{bin,files} target/tmp
cp "$(command -v busybox)" "$boot/disk/bin"
{
  echo '#!/bin/busybox sh'
  echo '/bin/busybox --install /bin'
  modprobe -d "$guest/kernel" -S "$release" -a --show-depends virtio_pci 9pnet_virtio 9p dummy crc32_generic rdma_rxe |
    while read -r verb module _; do
      [ "$verb" != insmod ] || { cp "$module" "$boot/disk" && echo "insmod /${module##*/} 2>/dev/null"; }
    done
  cat <<'END'
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=524288 files /files
for place in proc:proc sysfs:sys devtmpfs:dev; do mount -t ${place%:*} none /files/${place#*:}; done
mkdir /files/dev/shm && mount -t tmpfs none /files/dev/shm && cp /job /files/dev/shm
chroot /files /bin/bash /dev/shm/job
echo "the guest's command ended with $?"
poweroff -f
END
} >"$boot/disk/init"
chmod +x "$boot/disk/init"
{
  printf 'set -e; export PATH=%q; cd %q\n' "$PATH" "$PWD"
  cat <<'END'
export HOME=/dev/shm TMPDIR=/dev/shm MEMFERRY_TEST_RDMA=rxe0,rxe1 MEMFERRY_TEST_IN_GUEST=1
mount -t tmpfs none target/tmp
echo guest >/proc/sys/kernel/hostname
ip link set lo up
for index in 0 1; do
  ip link add roce$index up mtu 9000 type dummy
  ip address add 192.168.$index.1/24 dev roce$index
  rdma link add rxe$index type rxe netdev roce$index
done
END
  printf '%q ' "$@"
} >"$boot/disk/job"
(cd "$boot/disk" && find . | busybox cpio -o -H newc >../initrd 2>/dev/null)

timeout 1200 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3G -nic none -nographic -no-reboot \
  -kernel "$guest/kernel/boot/vmlinuz-$release" -initrd "$boot/initrd" -append 'console=ttyS0 quiet panic=-1' \
  -virtfs local,path=/,mount_tag=files,security_model=none,readonly=on,multidevs=remap </dev/null |
  sed -u 's/\r//; 1,/Booting from ROM/d; s/^\x1bc.*2J//' | tee "$boot/log"
grep -aq "the guest's command ended with 0" "$boot/log"
