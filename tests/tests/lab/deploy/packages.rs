//! These tests check the files of a release.

use std::process::Command;

use nodeproof_tests::lab::Lab;
use nodeproof_tests::lab::release::{VERSION, artifact, dist, python, source};
use nodeproof_tests::{Run, Site};

fn shell(script: &str) -> String {
    let mut bash = Command::new("bash");
    bash.current_dir(dist()).args(["-eo", "pipefail", "-c", script]).run().assert_success()
}

#[test]
fn the_static_agent_joins_from_an_empty_chroot() {
    let lab = Lab::new();
    let site = Site::init(&lab.host("198.18.0.5"), "");
    let (worker, _verifier) = (site.list("worker-1", &lab.host("198.18.0.11")), site.serve());
    std::fs::copy(artifact("nodeproof-agent", ""), worker.path("agent")).unwrap();
    let join = format!("/agent join {} --timeout 0", worker.join_flags());
    worker.host.command("chroot").arg(worker.path("")).words(&join).run().assert_success();
    assert!(worker.path("etc/kubernetes/kubelet.conf").exists());
}

#[test]
fn both_kinds_of_package_have_the_same_files_and_name_their_libraries() {
    for (package, has, needs) in [
        ("nodeproof", "man1/nodeproof-audit-verify.1.gz system/nodeproof.service", "libc"),
        ("nodeproof-agent", "completions/nodeproof-agent system/nodeproof-renew.timer", ""),
        ("nodeproof-agent-tpm", "bin/nodeproof-agent doc/nodeproof-agent-tpm/LICENSE", "libtss2"),
    ] {
        let (deb, rpm) = (format!("{package}_*.deb"), format!("{package}-{VERSION}-1.*.rpm"));
        let files =
            shell(&format!("dpkg-deb -c {deb} | awk '!/^d/ {{ print substr($6, 2) }}' | sort"));
        let listed = format!("rpm -qp --dump {rpm} | awk '$5 !~ /^04/ {{ print $1 }}' | sort");
        assert_eq!(shell(&listed), files);
        assert!(has.split(' ').all(|file| files.contains(&format!("/{file}\n"))), "{files}");
        let depends = shell(&format!("dpkg-deb -f {deb} Depends"));
        assert!(
            depends.contains(needs) && depends.trim().is_empty() == needs.is_empty(),
            "{depends}"
        );
        assert!(shell(&format!("rpm -qp --requires {rpm}")).contains(needs));
    }
}

#[test]
fn every_file_has_its_checksum_and_each_sbom_is_valid_and_the_program_s_own() {
    let checked = shell("sha256sum -c SHA256SUMS").lines().count();
    assert_eq!((checked, dist().read_dir().unwrap().count()), (14, 15));

    let validate = "
import sys
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
sys.exit(JsonStrictValidator(SchemaVersion.V1_5).validate_str(open(sys.argv[1]).read()))";
    for (package, has, lacks) in [
        ("nodeproof", "aws-sdk-ec2", "tss-esapi"),
        ("nodeproof-agent", "rustls", "tss-esapi"),
        ("nodeproof-agent-tpm", "tss-esapi", "kube"),
    ] {
        let path = dist().join(format!("{package}-{VERSION}.cdx.json"));
        python(validate).arg(&path).run().assert_success();
        let sbom = std::fs::read_to_string(path).unwrap();
        assert_eq!([has, lacks].map(|name| sbom.contains(&format!("/{name}@"))), [true, false]);
    }
}

#[test]
fn the_image_s_three_programs_run_in_it() {
    let (_lab, directory) = (Lab::new(), tempfile::tempdir().unwrap());
    let (image, directory) = (artifact("nodeproof", ".oci.tar"), directory.path().display());
    let printed = shell(&format!(
        "tar -C {directory} -xf {}; cd {directory}; umoci raw unpack --image .:{VERSION} root
         chroot root chown --version; chroot root nft add table inet trial
         chroot --userspec 65532:65532 root nodeproof demo",
        image.display()
    ));
    assert!(printed.contains("worker-1"), "{printed}");
}

#[test]
fn the_man_pages_and_the_completions_are_well_formed() {
    let directory = tempfile::tempdir().unwrap();
    Command::new(nodeproof_tests::binary("nodeproof"))
        .words("manuals --dir")
        .arg(directory.path())
        .run()
        .assert_success();
    let printed = shell(&format!(
        "cd {}; mandoc -T lint -W error man/man1/*; source bash-completion/completions/nodeproof-agent
         COMP_WORDS=(nodeproof-agent doc) COMP_CWORD=1
         $(complete -p nodeproof-agent | grep -o '_node[^ ]*') nodeproof-agent doc; echo $COMPREPLY",
        directory.path().display()
    ));
    assert_eq!(printed, "doctor\n");
}

#[test]
fn what_names_the_version_names_this_one() {
    for (path, words) in [
        ("deploy/static-pod.yaml", format!("nodeproof:{VERSION}\n")),
        ("deploy/helm/nodeproof/Chart.yaml", format!("appVersion: {VERSION}\n")),
    ] {
        assert!(std::fs::read_to_string(source(path)).unwrap().contains(&words), "{path}");
    }
}

#[test]
fn the_config_s_schema_takes_the_manual_s_examples_and_no_misspelt_key() {
    let validate = "
import glob, json, re, sys, jsonschema, yaml
schema = json.load(open('proto/config.schema.json'))
del schema['required']
validator, count = jsonschema.Draft202012Validator(schema), 0
validator.check_schema(schema)
for page in glob.glob('docs/**/*.md', recursive=True):
    for block in re.findall('```yaml\\n(.*?)```', open(page).read(), re.S):
        if next(iter(next(yaml.safe_load_all(block)))) in set(schema['properties']) - {'version'}:
            validator.validate(yaml.safe_load(block))
            count += 1
assert count > 15 and not validator.is_valid({'callback': {'prot': 1}})";
    python(validate).current_dir(source("")).run().assert_success();
}
