//! Writes files atomically, so that a reader or the next boot sees either the old content or the
//! new content in full.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{
    DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown,
};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use xattr::FileExt as _;

use crate::Error;

pub const SECRET: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

pub fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(Error::file(path)),
    }
}

/// Returns whether anything had to change. The caller must hold the state's lock.
pub fn ensure(path: &Path, content: &[u8], mode: u32) -> Result<bool, Error> {
    let has_mode = fs::metadata(path).is_ok_and(|found| found.permissions().mode() & 0o777 == mode);
    if has_mode && read(path)?.as_deref() == Some(content) {
        return Ok(false);
    }
    replace(path, content, mode).map_err(Error::file(path))?;
    Ok(true)
}

/// Replaces the content of a file that the agent does not own, and preserves the file's metadata.
pub fn rewrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            return replace(path, content, PUBLIC);
        }
        // Replacing the file would break its hard links.
        Ok(old) if old.nlink() > 1 => return overwrite(path, content),
        found => found?,
    };
    let like_the_old = |file: &File| {
        fchown(file, Some(old.uid()), Some(old.gid()))?;
        // The extended attributes hold the file's SELinux label and ACL.
        for name in xattr::list(path).into_iter().flatten() {
            file.set_xattr(&name, &xattr::get(path, &name)?.unwrap_or_default())?;
        }
        file.set_permissions(old.permissions())
    };
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    match replace_with(path, content, like_the_old) {
        // A file that is mounted on its own, as in a container, can only be written in place.
        Err(cause)
            if matches!(cause.kind(), ResourceBusy | ReadOnlyFilesystem | PermissionDenied) =>
        {
            overwrite(path, content)
        }
        result => result,
    }
}

/// Overwrites a file in place. The file is never empty during the write, and a full disk leaves it
/// unchanged.
fn overwrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let file = OpenOptions::new().write(true).open(path)?;
    let length = file.metadata()?.len();
    let growth = content.get(length as usize..).unwrap_or_default();
    file.write_all_at(growth, length).inspect_err(|_| drop(file.set_len(length)))?;
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)?;
    file.sync_all()
}

fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    replace_with(path, content, |file| file.set_permissions(Permissions::from_mode(mode)))
}

fn replace_with(
    path: &Path,
    content: &[u8],
    finish: impl Fn(&File) -> io::Result<()>,
) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    create_directory(directory, 0o755)?;
    // The temporary file has a fixed name, so that the next run removes what a killed run left
    // behind.
    let draft = with_suffix(path, ".nodeproof-new");
    let _ = fs::remove_file(&draft);
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(SECRET).open(&draft)?;
        file.write_all(content)?;
        finish(&file)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(directory)?.sync_all()
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Returns whether there was anything to remove.
pub fn remove(path: &Path) -> Result<bool, Error> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true).map_err(Error::file(path)),
    }
}

/// Atomically replaces `path` with a symlink to `target`.
pub fn link(path: &Path, target: &Path) -> Result<(), Error> {
    let draft = with_suffix(path, ".nodeproof-new");
    remove(&draft)?;
    std::os::unix::fs::symlink(target, &draft)
        .and_then(|()| fs::rename(&draft, path))
        .map_err(Error::file(path))
}

/// Creates the missing directories and syncs them to disk. Only the last directory gets `mode`.
pub fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_directory(parent, 0o755)?;
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    File::open(parent)?.sync_all()
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Checks that a file or directory at `path` could be created and written, without changing the
/// disk.
pub fn check_writable(path: &Path) -> Result<(), Error> {
    let nearest = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    access(nearest, AccessFlags::W_OK).map_err(|errno| Error::file(nearest)(errno.into()))
}
