#!/usr/bin/env bash
# Usage: node.sh DISK COMMAND...
#
# Boots a machine in the current network namespace. It runs COMMAND, which is usually the agent,
# then containerd and a kubelet, which is restarted whenever it exits. All that they write goes to
# DISK, and their cgroups, processes and sysctls are isolated from the host. SIGTERM switches the
# machine off. If COMMAND is `systemd`, a real systemd starts the programs instead.
set -euo pipefail
shopt -s inherit_errexit

is_cgroup_v2() { [[ -f /sys/fs/cgroup/cgroup.controllers ]]; }

# Prints a line of TYPE MOUNT-POINT OPTIONS for each cgroup hierarchy.
hierarchies() { awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" { print $3, $2, $4 }' /proc/self/mounts; }

# Creates one cgroup in each hierarchy, and prints its path.
make_cgroups() {
  local type point options controllers path parent setting
  while read -r type point options; do
    # In version 2, a cgroup that has processes cannot give its children controllers.
    parent=$point
    if [[ $type == cgroup ]]; then
      while IFS=: read -r _ controllers path; do
        if [[ -n $controllers && ,$options, == *,$controllers,* ]]; then parent=$point$path; fi
      done </proc/self/cgroup
    fi
    mkdir "$parent/nodeproof-lab-$1"
    for setting in cpuset.cpus cpuset.mems; do
      if [[ $type == cgroup && -f $parent/$setting ]]; then
        cat "$parent/$setting" >"$parent/nodeproof-lab-$1/$setting"
      fi
    done
    echo "$parent/nodeproof-lab-$1"
  done < <(hierarchies)
}

switch_off() {
  kill -KILL "$machine" 2>/dev/null || true
  for _ in {1..50}; do
    find "${cgroups[@]}" -depth -type d -exec rmdir {} + 2>/dev/null || true
    [[ -n $(ls -d "${cgroups[@]}" 2>/dev/null) ]] || break
    sleep 0.1
  done
}

outside() {
  local made
  made=$(make_cgroups "$$-$RANDOM")
  mapfile -t cgroups <<<"${made:?no cgroup is mounted}"
  (
    for cgroup in "${cgroups[@]}"; do echo 0 >"$cgroup/cgroup.procs"; done
    exec unshare --mount --pid --fork --kill-child --mount-proc --uts --ipc --cgroup \
      bash "$0" --inside "$@"
  ) &
  machine=$!
  trap switch_off EXIT
  trap exit TERM
  wait
}

mount_disk() {
  local directory
  for directory in etc var opt usr; do
    mkdir -p "$disk/$directory" "$disk/work/$directory"
    mount -t overlay overlay -o "lowerdir=/$directory,upperdir=$disk/$directory,workdir=$disk/work/$directory" "/$directory"
  done
  mount -t tmpfs tmpfs /run
  # These are plain directories, because an overlay cannot hold overlays. The bind mounts also hide
  # any cluster that the host itself runs.
  for directory in var/lib/{kubelet,containerd,nodeproof} etc/{kubernetes,cni}; do
    mkdir -p "$disk/plain/$directory" "/$directory"
    mount --bind "$disk/plain/$directory" "/$directory"
  done
  rm -f /etc/resolv.conf /etc/hosts
  echo '127.0.0.1 localhost' >/etc/hosts
  [[ ! -f $disk/plain/hosts ]] || cat "$disk/plain/hosts" >>/etc/hosts
}

mount_cgroups() {
  local mounts type point options controllers
  mounts=$(hierarchies)
  umount -R /sys/fs/cgroup
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r type point options; do
    mkdir -p "$point"
    mount -t "$type" -o "$options" "$type" "$point"
  done <<<"$mounts"
  if is_cgroup_v2; then
    mkdir /sys/fs/cgroup/init
    echo 0 >/sys/fs/cgroup/init/cgroup.procs
    read -ra controllers </sys/fs/cgroup/cgroup.controllers
    echo "${controllers[@]/#/+}" >/sys/fs/cgroup/cgroup.subtree_control
  fi
}

# The kubelet requires these sysctl values, but setting them would affect the whole host.
shield_sysctls() {
  local directory setting
  for directory in vm kernel fs; do mount --bind -o ro "/proc/sys/$directory" "/proc/sys/$directory"; done
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
    echo "${setting#*=}" >"/run/${setting//\//.}"
    mount --bind "/run/${setting//\//.}" "/proc/sys/${setting%=*}"
  done
}

write_configs() {
  mkdir -p /etc/cni/net.d /run/kubelet.d
  cat >/etc/cni/net.d/lab.conflist <<'END'
{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.19.1.0/24"}}]}
END
  cat >/run/containerd.toml <<'END'
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.invalid/busybox:1"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
END
  cat >/run/kubelet.d/lab.conf <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
resolvConf: ""
evictionHard: {memory.available: 10Mi}
imageGCHighThresholdPercent: 100
authentication: {x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
authorization: {mode: AlwaysAllow}
END
  head -n 2 /run/kubelet.d/lab.conf >/run/kubelet.yaml
  if [[ -f /etc/kubernetes/more-kubelet.conf ]]; then
    cat /run/kubelet.yaml /etc/kubernetes/more-kubelet.conf >/run/kubelet.d/more.conf
  fi
}

# Imports an image in the format of `docker save`. It is also every pod's sandbox image.
import_image() (
  mkdir -p /run/image/root/bin && cd /run/image
  cp "$(command -v busybox)" root/bin/busybox
  tar -C root -cf layer.tar bin
  local layer
  read -r layer _ < <(sha256sum layer.tar)
  printf '{"architecture": "%s", "os": "linux", "config": {"Cmd": %s}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
    "$(uname -m)" '["/bin/busybox", "sleep", "100000"]' "$layer" >config.json
  echo '[{"Config": "config.json", "RepoTags": ["lab.invalid/busybox:1"], "Layers": ["layer.tar"]}]' >manifest.json
  tar -cf - config.json manifest.json layer.tar | ctr -n k8s.io images import -
)

# Runs the kubelet, with the flags of kubeadm's systemd unit if kubeadm has set the kubelet up.
run_kubelet() {
  local flags
  if [[ -f /var/lib/kubelet/kubeadm-flags.env ]]; then
    # shellcheck source=/dev/null
    source /var/lib/kubelet/kubeadm-flags.env
    flags="--config /var/lib/kubelet/config.yaml --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS"
  else
    # shellcheck source=/dev/null
    source /etc/kubernetes/nodeproof-kubelet.env
    flags="--config /run/kubelet.yaml $NODEPROOF_KUBELET_ARGS"
  fi
  echo "lab: the kubelet starts"
  # shellcheck disable=SC2086 # It is a list of flags.
  kubelet --config-dir /run/kubelet.d --kubeconfig /etc/kubernetes/kubelet.conf $flags &
  echo $! >/run/kubelet.pid
  wait $! || true
}

# Runs systemd with kubeadm's kubelet unit. The host's units are hidden, because they would set up
# devices and sysctls.
systemd() {
  local directory target program
  for directory in {usr/lib,etc}/systemd/system usr/lib/systemd/system-generators; do
    mkdir -p "$disk/plain/$directory" "/$directory"
    mount --bind "$disk/plain/$directory" "/$directory"
  done
  for program in kubelet kubeadm; do
    [[ -e /usr/local/bin/$program ]] || ln -s "$(command -v "$program")" /usr/local/bin
  done
  cd /usr/lib/systemd/system
  for target in sysinit basic timers network-online shutdown; do
    printf '[Unit]\nDefaultDependencies=no\n' >"$target.target"
  done
  printf '[Unit]\nWants=containerd.service timers.target\n' >multi-user.target
  mkdir -p service.d
  printf '[Service]\nStandardOutput=append:/run/units.log\n' >service.d/log.conf
  printf '[Service]\nType=notify\nDelegate=yes\nExecStart=containerd --config /run/containerd.toml\n' >containerd.service
  cat >kubelet.service <<'END'
[Unit]
StartLimitIntervalSec=0
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
Environment=KUBELET_EXTRA_ARGS=--config-dir=/run/kubelet.d
ExecStart=kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
END
  [[ -f /var/lib/kubelet/kubeadm-flags.env ]] || cp /run/kubelet.yaml /var/lib/kubelet/config.yaml
  echo "$1" >/etc/hostname
  echo 1 >/proc/sys/net/ipv4/ip_forward
  touch /run/units.log
  tail -f /run/units.log &
  cd /
  container=lab exec /usr/lib/systemd/systemd --unit=multi-user.target --log-target=null --show-status=no
}

inside() {
  # The following steps must never run on the host itself.
  [[ $$ == 1 ]]
  disk=$1
  mount_disk
  mount_cgroups
  shield_sysctls
  mount --make-rshared /
  write_configs
  "${@:2}"

  containerd --config /run/containerd.toml &
  for _ in {1..300}; do [[ -S /run/containerd/containerd.sock ]] || sleep 0.1; done
  import_image
  if [[ -f /etc/kubernetes/nodeproof-kubeadm.yaml ]]; then
    echo 1 >/proc/sys/net/ipv4/ip_forward
    { kubeadm join --config /etc/kubernetes/nodeproof-kubeadm.yaml && echo "lab: kubeadm joined"; } &
    for _ in {1..600}; do [[ -f /var/lib/kubelet/kubeadm-flags.env ]] || sleep 0.1; done
  fi
  for _ in {1..100}; do
    run_kubelet
    sleep 1
  done
}

if [[ $1 == --inside ]]; then inside "${@:2}"; else outside "$@"; fi
