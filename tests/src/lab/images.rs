//! Makes what a virtual machine boots, from the Debian packages that `tests/run` has unpacked.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::Swtpm;
use crate::Host;
use crate::{Run, binary, once_per_run};

pub const COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1";

/// Some of these are built into later kernels.
const MODULES: &str = "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci failover net_failover virtio_net virtio_blk";

pub struct Image {
    dir: TempDir,
    /// These are the names of OVMF's code and of its variables, which hold the Secure Boot keys.
    pub(super) firmware: [&'static str; 2],
    /// Without a disk, the firmware gets the kernel from QEMU, with this command line.
    pub(super) direct: Option<String>,
}

pub(super) fn packages() -> PathBuf {
    std::env::var_os("NODEPROOF_VM").expect("the virtual machine needs tests/run").into()
}

/// Returns a directory with `vmlinuz`, and an `initrd` that has busybox and the agent.
pub(super) fn kernel() -> PathBuf {
    once_per_run("kernel", |dir| {
        fs::write(dir.join("init"), include_str!("vm-init.sh")).unwrap();
        shell(
            dir,
            &format!(
                r#"
            cp "$VM"/boot/vmlinuz-* vmlinuz
            install -D init root/init
            install -D "$(command -v busybox)" root/bin/busybox && ln -s busybox root/bin/sh
            install -s {agent} root/bin/nodeproof-agent
            driver=$(dirname "$(ldd {agent} | grep -o '/.*libtss2-esys[^ ]*')")/libtss2-tcti-device.so.0
            for library in $driver $(ldd {agent} "$driver" | grep -o '/[^ ]* (' | tr -d '('); do install -D "$library" "root$library"; done
            mkdir root/modules && n=10
            for module in {MODULES}; do
              for file in $(find "$VM" -path "$VM/debian*" -prune -o -name "$module.ko*" -print); do xzcat -f "$file" >root/modules/$n; n=$((n + 1)); done
            done
            (cd root && find . | sort | cpio --quiet -o -H newc) >initrd
        "#,
                agent = binary("nodeproof-agent").display()
            ),
        );
    })
}

#[track_caller]
fn shell(dir: &Path, script: &str) {
    Command::new("bash")
        .args(["-euo", "pipefail", "-c", script])
        .env("VM", packages())
        .current_dir(dir)
        .run()
        .assert_success();
}

impl Image {
    const MICROSOFT: [&str; 2] = ["OVMF_CODE_4M.secboot.fd", "OVMF_VARS_4M.ms.fd"];

    pub fn direct(command_line: &str) -> Self {
        Self {
            direct: Some(command_line.into()),
            ..Self::new(["OVMF_CODE_4M.fd", "OVMF_VARS_4M.fd"])
        }
    }

    /// Debian's shim and GRUB under Secure Boot. The command line names the disk by its `serial`.
    pub fn grub(serial: &str, more: &str) -> Self {
        let image = Self::new(Self::MICROSOFT);
        image.run(&format!("mkdir esp && cp {}/{{vmlinuz,initrd}} esp", kernel().display()));
        image.add_grub(&format!("root=UUID=$id {more}"));
        image.make_disk(serial);
        image
    }

    /// A unified kernel image under Secure Boot, whose PCR 11 `systemd-measure` has signed with `key`.
    pub fn unified(command_line: &str, key: &Path) -> Self {
        let image = Self::new(["OVMF_CODE_4M.secboot.fd", "OVMF_VARS_4M.snakeoil.fd"]);
        fs::write(image.path("cmdline"), command_line).unwrap();
        // Before systemd 254, signing needs some TPM.
        let _tpm = Swtpm::new(&Host::here([127, 0, 0, 1].into()), 2321, Swtpm::BLANK);
        image.run(&format!(r#"
            cp {kernel}/vmlinuz linux && cp {kernel}/initrd . && echo ID=lab >osrel
            openssl pkey -in {key} -pubout -out pcrpkey
            parts="--linux=linux --osrel=osrel --cmdline=cmdline --initrd=initrd --pcrpkey=pcrpkey --bank=sha256 --json=short"
            /usr/lib/systemd/systemd-measure sign $parts --tpm2-device=swtpm:host=127.0.0.1,port=2321 --private-key={key} --public-key=pcrpkey >pcrsig
            /usr/lib/systemd/systemd-measure calculate $parts >calculated.json
            stub=$VM/usr/lib/systemd/boot/efi/linuxx64.efi.stub sections=()
            at=$((0x$(objdump -p "$stub" | awk '$1 == "ImageBase" {{ print $2 }}') + 0x100000))
            for name in osrel cmdline pcrsig pcrpkey initrd linux; do
              sections+=(--add-section ".$name=$name" --change-section-vma ".$name=$at")
              at=$(((at + $(stat -c %s $name)) / 4096 * 4096 + 4096))
            done
            objcopy "${{sections[@]}}" "$stub" unsigned.efi
            openssl pkey -in "$VM"/usr/share/ovmf/PkKek-1-snakeoil.key -passin pass:snakeoil -out db.key
            mkdir -p esp/EFI/BOOT
            sbsign --key db.key --cert "$VM"/usr/share/ovmf/PkKek-1-snakeoil.pem --output esp/EFI/BOOT/BOOTX64.EFI unsigned.efi
        "#, kernel = kernel().display(), key = key.display()));
        image.make_disk("0000aaaa");
        image
    }

    /// Debian with systemd and cloud-init, behind shim and GRUB. Its root is the machine's own disk.
    pub fn debian() -> Self {
        let image = Self::new(Self::MICROSOFT);
        image.run(r#"mkdir esp && cp "$VM"/debian/boot/vmlinuz-* esp/vmlinuz && cp "$VM"/debian/boot/initrd.img-* esp/initrd"#);
        image.add_grub("root=/dev/vda rw net.ifnames=0 loglevel=7 systemd.show_status=1");
        image.make_disk("0000aaaa");
        image
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.path().join(file)
    }

    fn new(firmware: [&'static str; 2]) -> Self {
        Self { dir: tempfile::tempdir().unwrap(), firmware, direct: None }
    }

    #[track_caller]
    fn run(&self, script: &str) {
        shell(self.dir.path(), script);
    }

    fn add_grub(&self, arguments: &str) {
        self.run(r#"
            install -D "$VM"/usr/lib/shim/shimx64.efi.signed esp/EFI/BOOT/BOOTX64.EFI
            install -D "$VM"/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed esp/EFI/BOOT/grubx64.efi
            mkdir esp/EFI/debian
        "#);
        let config = format!(
            "probe --set=id --fs-uuid $root\nlinux /vmlinuz {COMMAND_LINE} {arguments}\ninitrd /initrd\nboot\n"
        );
        fs::write(self.path("esp/EFI/debian/grub.cfg"), config).unwrap();
    }

    fn make_disk(&self, serial: &str) {
        self.run(&format!(
            "
            truncate -s 200M disk && sgdisk -n 1:2048:0 -t 1:ef00 disk
            mkfs.vfat -i {serial} --offset 2048 disk 200000
            mcopy -s -i disk@@1M esp/* ::
        "
        ));
    }
}
