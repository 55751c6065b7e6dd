//! Writing a file so that a reader, or the next boot, sees the old content or the new, whole.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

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

pub fn replace(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    create_folder(folder, 0o755)?;
    // A fixed name, so that the next run clears away what a killed one left.
    let draft = with_suffix(path, ".nodeproof-new");
    let _ = fs::remove_file(&draft);
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(SECRET).open(&draft)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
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

/// Puts a link to `target` in the place of `path`.
pub fn link(path: &Path, target: &Path) -> Result<(), Error> {
    let draft = with_suffix(path, ".nodeproof-new");
    remove(&draft)?;
    std::os::unix::fs::symlink(target, &draft)
        .and_then(|()| fs::rename(&draft, path))
        .map_err(Error::file(path))
}

/// Creates what is missing, durably. Only the last folder gets `mode`.
pub fn create_folder(path: &Path, mode: u32) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.is_dir()) else { return Ok(()) };
    create_folder(parent, 0o755)?;
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    File::open(parent)?.sync_all()
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Whether `folder` could be made and written in. It leaves the disk as it is.
pub fn check_writable(folder: &Path) -> Result<(), Error> {
    let nearest = folder.ancestors().find(|folder| folder.is_dir()).unwrap_or(folder);
    access(nearest, AccessFlags::W_OK).map_err(|errno| Error::file(nearest)(errno.into()))
}
