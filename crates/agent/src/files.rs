//! Writing a file so that a reader, or the next boot, sees the old content or the new, whole.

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

/// Changes the content of a file that is somebody else's, and nothing else about it.
pub fn rewrite(path: &Path, content: &[u8]) -> io::Result<()> {
    let old = match fs::metadata(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            return replace(path, content, PUBLIC);
        }
        // A new file would part it from its other names.
        Ok(old) if old.nlink() > 1 => return overwrite(path, content),
        found => found?,
    };
    let like_the_old = |file: &File| {
        fchown(file, Some(old.uid()), Some(old.gid()))?;
        // These hold its SELinux label and its ACL.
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

/// It is never empty meanwhile, and a full disk leaves it as it was.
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
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    create_folder(folder, 0o755)?;
    // A fixed name, so that the next run clears away what a killed one left.
    let draft = with_suffix(path, ".nodeproof-new");
    let _ = fs::remove_file(&draft);
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(SECRET).open(&draft)?;
        file.write_all(content)?;
        finish(&file)?;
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

/// Whether a file or a folder could be made and written. It leaves the disk as it is.
pub fn check_writable(path: &Path) -> Result<(), Error> {
    let nearest = path.ancestors().find(|path| path.exists()).unwrap_or(path);
    access(nearest, AccessFlags::W_OK).map_err(|errno| Error::file(nearest)(errno.into()))
}
