#!/bin/sh
# The first process of a virtual machine. It takes its address from its MAC address, so that one image
# serves every machine, and gives the test a shell on port 2323.
set -e
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp /state
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t securityfs securityfs /sys/kernel/security
for module in /modules/*; do insmod "$module"; done

# With Secure Boot on, the kernel takes only a signed IMA policy.
printf 'measure func=BPRM_CHECK mask=MAY_EXEC\nmeasure func=MMAP_CHECK mask=MAY_EXEC\n' \
  >/sys/kernel/security/ima/policy || true

mount -t ext4 /dev/vda /state
ip address add "198.18.0.$((0x$(cut -d: -f6 /sys/class/net/eth0/address)))/16" dev eth0
ip link set lo up
ip link set eth0 up
exec nc -ll -p 2323 -e /bin/sh
