use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use tokio::time::Instant;

use super::*;
use crate::Source as Followed;

/// Checks for a change, and returns the new address of machine `w` if one was loaded.
async fn change(source: &mut Followed) -> Option<String> {
    let machines = source.change(Instant::now()).await?.unwrap();
    Some(machines.address_of(&"w".parse().unwrap())?.to_string())
}

fn followed(text: &str) -> (tempfile::TempDir, std::path::PathBuf, Followed) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("hosts");
    fs::write(&path, text).unwrap();
    let (source, _) = Followed::open(Some(&path), &rules(GROUPS)).unwrap();
    (dir, path, source)
}

#[tokio::test(start_paused = true)]
async fn a_file_is_not_taken_in_while_its_writer_has_it_open() {
    let (_dir, path, mut source) = followed("nodes: []\n");
    let mut writer = File::create(&path).unwrap();
    writer.write_all(b"nodes:\n- name: w\n  address: 198.18.0.25\n").unwrap();
    for _ in 0..3 {
        assert_eq!(change(&mut source).await, None, "its TPM may be still to come");
        tokio::time::advance(Duration::from_secs(60)).await;
    }
    drop(writer);
    assert_eq!(change(&mut source).await.unwrap(), "198.18.0.25");
}

#[tokio::test(start_paused = true)]
async fn a_file_that_ends_in_the_middle_of_a_word_waits_for_the_rest() {
    let (_dir, path, mut source) = followed("nodes: []\n");
    fs::write(&path, "[workers]\nw ip=198.18.0.2").unwrap();
    assert_eq!(change(&mut source).await, None);
    tokio::time::advance(Duration::from_secs(5)).await;
    File::options().append(true).open(&path).unwrap().write_all(b"5").unwrap();
    assert_eq!(change(&mut source).await, None);
    tokio::time::advance(Duration::from_secs(10)).await;
    assert_eq!(change(&mut source).await.unwrap(), "198.18.0.25");

    fs::write(&path, "[workers]\nw ip=198.18.0.126").unwrap();
    assert_eq!(change(&mut source).await.unwrap(), "198.18.0.126", "that is its editor's habit");
}

#[tokio::test(start_paused = true)]
async fn a_change_to_a_file_of_variables_is_taken_in_also_if_the_directory_is_new() {
    let (dir, _, mut source) = followed("[workers]\nw ip=198.18.0.1\n");
    assert_eq!(change(&mut source).await, None);
    fs::create_dir(dir.path().join("host_vars")).unwrap();
    for address in ["198.18.0.2", "198.18.0.33"] {
        fs::write(dir.path().join("host_vars/w.yml"), format!("ip: {address}\n")).unwrap();
        assert_eq!(change(&mut source).await.unwrap(), address);
    }
}
