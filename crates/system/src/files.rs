//! These helpers create files that survive a crash, and that the verifier can open no matter which
//! user created them.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use nix::fcntl::{FallocateFlags, OFlag, fallocate};
use tempfile::NamedTempFile;

pub fn make_directory(directory: &Path) -> io::Result<()> {
    if !directory.is_dir() {
        DirBuilder::new().recursive(true).mode(0o750).create(directory)?;
        File::open(parent(directory))?.sync_all()?;
    }
    Ok(())
}

/// Opens a file for reading and writing. If the file is new, its directory entry is durable on
/// return.
pub fn open_or_create(path: &Path, mode: u32) -> io::Result<File> {
    let mut options = no_links();
    options.write(true).mode(mode);
    let file = match options.clone().create_new(true).open(path) {
        Ok(new) => chown_to_dir_owner(new, path),
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => options.open(path)?,
        Err(cause) => return Err(cause),
    };
    File::open(parent(path))?.sync_all()?;
    Ok(file)
}

/// Returns options that do not follow symlinks. Otherwise, someone who can write to the log's
/// directory could make us read or overwrite a key.
pub fn no_links() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits());
    options
}

/// Allocates disk blocks for the next `bytes` of a file, and leaves its length as it is. Those
/// bytes can then be appended however full another process keeps the disk.
pub fn preallocate(file: &File, bytes: i64) -> io::Result<()> {
    let end = file.metadata()?.len() as i64;
    Ok(fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, end + bytes)?)
}

/// Writes a file atomically. If the file exists and `replaces` is false, this fails with
/// `AlreadyExists`.
pub fn write_whole(path: &Path, bytes: &[u8], mode: u32, replaces: bool) -> io::Result<()> {
    make_directory(parent(path))?;
    let mut draft = NamedTempFile::new_in(parent(path))?;
    draft.write_all(bytes)?;
    draft.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    chown_to_dir_owner(draft.as_file().try_clone()?, path).sync_all()?;
    if replaces { draft.persist(path) } else { draft.persist_noclobber(path) }?;
    File::open(parent(path))?.sync_all()
}

/// Gives the file to the directory's owner, so that a command run under sudo does not lock the
/// verifier out.
fn chown_to_dir_owner(file: File, path: &Path) -> File {
    if let Ok(directory) = parent(path).metadata() {
        let _only_root_may = fchown(&file, Some(directory.uid()), Some(directory.gid()));
    }
    file
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref())
}
