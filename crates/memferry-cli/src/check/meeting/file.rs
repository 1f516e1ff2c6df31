//! Rank 0's address in a file, in a directory that the ranks share.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::MAX_ADDRESS;

const MAX_NAME: usize = 200;

pub(super) struct AddressFile {
    directory: PathBuf,
    name: String,
}

impl AddressFile {
    pub(super) fn new(directory: Option<&Path>, job_id: &str) -> Result<Self> {
        ensure!(directory.is_some() || !job_id.is_empty(), "nothing tells this run's file from another's");
        let in_home = || Some(std::env::home_dir()?.join(".cache/memferry"));
        let directory =
            directory.map(Path::to_owned).or_else(in_home).context("there is no home directory")?;
        let id = job_id.chars().take(MAX_NAME).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' });
        Ok(Self { directory, name: format!("check-{}", String::from_iter(id)) })
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    fn path(&self) -> PathBuf {
        self.directory.join(&self.name)
    }

    /// Writes the file so that only its owner can read it. It appears atomically, and replaces any that an earlier run
    /// left.
    pub(super) fn post(self, address: &str) -> Result<Self> {
        let draft = self.directory.join(format!("{}.{:x}", self.name, fastrand::u64(..)));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
            OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&draft)?
                .write_all(address.as_bytes())?;
            fs::rename(&draft, self.path())
        };
        let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
        written.with_context(|| format!("cannot write in {}", self.directory.display()))?;
        Ok(self)
    }

    /// The address, once it is there. Another user's file is ignored, since that user could pose as rank 0.
    pub(super) fn read(&self) -> Option<String> {
        // NFS remembers for up to a minute that a name was missing, unless its directory is opened anew.
        drop(fs::read_dir(&self.directory));
        let is_ours =
            |file: fs::Metadata| file.is_file() && file.uid() == rustix::process::geteuid().as_raw();
        fs::symlink_metadata(self.path()).is_ok_and(is_ours).then_some(())?;
        let mut address = String::new();
        File::open(self.path()).ok()?.take(MAX_ADDRESS).read_to_string(&mut address).ok()?;
        Some(address)
    }

    pub(super) fn remove(&self) {
        drop(fs::remove_file(self.path()));
    }
}
