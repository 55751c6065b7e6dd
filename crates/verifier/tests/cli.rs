use std::process::Command;

use clap::CommandFactory;

fn nodeproof(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_nodeproof")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_demo_shows_a_join_a_refusal_and_a_verified_log_on_one_screen() {
    let shown = nodeproof(&["demo"]);
    for words in ["JOINED as system:node:worker-1", "REFUSED: callback_unreachable", "intact"] {
        assert!(shown.contains(words), "{shown}");
    }
    assert!(shown.lines().count() <= 24, "{shown}");
}

#[test]
fn the_demo_keeps_its_files_if_asked() {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path().join("a demo");
    nodeproof(&["demo", "--dir", dir.to_str().unwrap()]);
    assert!(dir.join("worker-1/etc/kubernetes/kubelet.conf").exists());
    let config = dir.join("nodeproof.yaml");
    let verified = nodeproof(&["audit", "verify", "--config", config.to_str().unwrap()]);
    assert!(verified.contains("1 joined, 1 refused"), "{verified}");
}

#[test]
fn every_command_s_help_has_an_example() {
    let mut commands = vec![nodeproof::cli::Cli::command()];
    commands[0].clone().debug_assert();
    commands[0].build();
    while let Some(mut command) = commands.pop() {
        commands.extend(command.get_subcommands().filter(|one| one.get_name() != "help").cloned());
        assert!(command.render_help().to_string().contains("Example:\n  nodeproof "), "{command}");
    }
}
