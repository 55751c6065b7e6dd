//! A virtual machine with real firmware, a real kernel and swtpm behind `/dev/tpmrm0`. It is emulated, so it
//! needs no KVM, and its only network is a tap device on the hub.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::images::{Image, kernel, packages};
use crate::{Daemon, Finished, Host, Run, wait_until};

pub struct Vm {
    /// QEMU, and then swtpm.
    running: Vec<Daemon>,
    dir: TempDir,
    last: u8,
}

impl Vm {
    /// Creates a machine at 198.18.0.`last` with an empty disk. It is off.
    pub fn new(last: u8) -> Self {
        let vm = Self { running: Vec::new(), dir: tempfile::tempdir().unwrap(), last };
        for words in [
            "swtpm_setup --tpm2 --tpmstate . --createek --pcr-banks sha1,sha256",
            "mkfs.ext4 -q disk 16M",
            &format!("ip tuntap add tap{last} mode tap"),
            &format!("ip link set tap{last} master hub up"),
        ] {
            vm.command(words).run().assert_success();
        }
        vm
    }

    /// Puts Debian on the disk, with a NoCloud seed.
    pub fn install_debian(&self, user_data: &str) {
        let root = self.dir.path().join("root");
        self.command("cp -a --reflink=auto")
            .arg(packages().join("debian"))
            .arg(&root)
            .run()
            .assert_success();
        let network = format!(
            "version: 1\nconfig: [{{type: physical, name: eth0, subnets: [{{type: static, address: {}/16}}]}}]",
            self.host().address
        );
        for (file, text) in [
            // No other data source may be tried, since each dials a metadata address.
            (
                "etc/cloud/cloud.cfg.d/99-lab.cfg",
                "datasource_list: [NoCloud]\nssh_genkeytypes: []\nlocale: false",
            ),
            // User-data is for an image that has a kubelet.
            (
                "etc/systemd/system/kubelet.service",
                "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target",
            ),
            ("var/lib/cloud/seed/nocloud/meta-data", "instance-id: lab"),
            ("var/lib/cloud/seed/nocloud/network-config", &network),
            ("var/lib/cloud/seed/nocloud/user-data", user_data),
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), text).unwrap();
        }
        self.command("mkfs.ext4 -qF -d root disk 1G").run().assert_success();
    }

    pub fn host(&self) -> Host {
        Host::here(Ipv4Addr::new(198, 18, 0, self.last).into())
    }

    /// Cuts the power if it is on, and starts `image`.
    pub fn power_on(&mut self, image: &Image) {
        self.power_off();
        let (root, last, socket) =
            (packages().display().to_string(), self.last, self.dir.path().join("tpm.sock"));
        let [code, variables] = image.firmware.map(|file| format!("{root}/usr/share/OVMF/{file}"));
        if !self.dir.path().join("variables").exists() {
            fs::copy(variables, self.dir.path().join("variables")).unwrap();
        }
        let _absent = fs::remove_file(&socket);
        let tpm = self
            .command("swtpm socket --tpm2 --tpmstate dir=. --ctrl type=unixio,path=tpm.sock")
            .start();
        wait_until("swtpm listens", || socket.exists());
        let mut qemu = self.command(&format!(
            "{root}/usr/bin/qemu-system-x86_64 -L {root}/usr/share/qemu -machine q35,smm=on -accel tcg -cpu qemu64,+rdrand -m 768
             -nodefaults -display none -serial stdio -no-reboot -global driver=cfi.pflash01,property=secure,value=on
             -drive if=pflash,format=raw,readonly=on,file={code} -drive if=pflash,format=raw,file=variables
             -chardev socket,id=c,path=tpm.sock -tpmdev emulator,id=t,chardev=c -device tpm-tis,tpmdev=t
             -netdev tap,id=n,ifname=tap{last},script=no,downscript=no
             -device virtio-net-pci,netdev=n,romfile=,mac=52:54:00:00:00:{last:02x}
             -drive if=none,id=a,format=raw,file=disk -device virtio-blk-pci,drive=a"
        ));
        match &image.direct {
            Some(line) => qemu.words(&format!("-kernel {0}/vmlinuz -initrd {0}/initrd -append", kernel().display())).arg(line),
            None => qemu.words(&format!("-drive if=none,id=b,format=raw,file={},snapshot=on -device virtio-blk-pci,drive=b,bootindex=1", image.path("disk").display())),
        };
        self.running = vec![
            qemu.env("QEMU_MODULE_DIR", format!("{root}/usr/lib/x86_64-linux-gnu/qemu")).start(),
            tpm,
        ];
    }

    pub fn power_off(&mut self) {
        self.running.iter_mut().for_each(|daemon| daemon.signal(Signal::SIGKILL));
        self.running.clear();
    }

    /// Waits until the serial console has shown `words`.
    pub fn wait_for(&mut self, words: &str) {
        self.running[0].wait_for(words);
    }

    /// Starts `image`, and waits for its shell.
    pub fn boot(&mut self, image: &Image) {
        self.power_on(image);
        wait_until("the virtual machine has booted", || {
            self.running[0].has_ended() || self.connect().is_ok()
        });
    }

    /// Runs a script. `stdout` has both of its streams.
    pub fn run(&self, script: &str) -> Finished {
        let (mut shell, mut printed) = (self.connect().unwrap(), String::new());
        shell.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        writeln!(
            shell,
            "(set -e; {script}) </dev/null 2>&1; code=$?; sync; echo \"exit $code\"; exit"
        )
        .unwrap();
        shell.read_to_string(&mut printed).unwrap();
        let (stdout, code) = printed.rsplit_once("exit ").unwrap();
        Finished { code: code.trim().parse().ok(), stdout: stdout.into(), stderr: String::new() }
    }

    fn connect(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect_timeout(
            &SocketAddr::new(self.host().address, 2323),
            Duration::from_secs(2),
        )
    }

    fn command(&self, words: &str) -> Command {
        let (program, words) = words.split_once(' ').unwrap();
        let mut command = self.host().command(program);
        command.current_dir(self.dir.path()).words(words);
        command
    }
}
