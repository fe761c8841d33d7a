//! A backup's files. Record files are written once and flushed, and count only when a new manifest has replaced the
//! old, so an interruption leaves the last whole backup as it was.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use ringwake_wire::Offset;
use ringwake_wire::batch::Entry;

use super::manifest::{Manifest, RecordFile};
use crate::exit::Exit;

const MANIFEST: &str = "manifest.json";
const NEW_MANIFEST: &str = "manifest.new";
const RECORDS: &str = "records";
const EXTENSION: &str = "batches";
const READ_BYTES: usize = 4 << 20;

pub struct Directory {
    root: PathBuf,
    /// Holds the lock.
    handle: File,
}

pub struct Writer {
    path: PathBuf,
    file: File,
    pub written: RecordFile,
}

pub struct Reader {
    file: File,
    /// The start of a batch that has been read only in part.
    rest: Bytes,
    bytes: u64,
    crc32c: u32,
}

fn file_name(id: u64) -> String {
    format!("{id:016x}.{EXTENSION}")
}

impl Directory {
    pub fn read(root: &Path) -> anyhow::Result<Self> {
        let handle = File::open(root).with_context(|| format!("cannot read {}", root.display()))?;
        ensure!(handle.try_lock_shared().is_ok(), "a backup is being written to {}", root.display());
        Ok(Self { root: root.into(), handle })
    }

    pub fn write(root: &Path) -> anyhow::Result<Self> {
        let (shown, create) = (root.display(), |path| fs::DirBuilder::new().recursive(true).mode(0o700).create(path));
        let handle =
            create(root.to_owned()).and_then(|()| File::open(root)).with_context(|| format!("cannot use {shown}"))?;
        ensure!(handle.try_lock().is_ok(), "{shown} is in use by another backup or restore");
        let is_backup = root.join(MANIFEST).exists();
        for entry in fs::read_dir(root)? {
            let name = entry?.file_name();
            let is_ours = is_backup || [NEW_MANIFEST, RECORDS, "lost+found"].iter().any(|known| name == *known);
            ensure!(is_ours, "{shown} holds {name:?} and is no backup; name an empty directory");
        }
        create(root.join(RECORDS)).with_context(|| format!("cannot write to {shown}"))?;
        File::open(root.join(".."))?.sync_all()?;
        Ok(Self { root: root.into(), handle })
    }

    fn path_of(&self, file: &RecordFile) -> PathBuf {
        self.root.join(RECORDS).join(file_name(file.id))
    }

    pub fn manifest(&self) -> anyhow::Result<Option<Manifest>> {
        let path = self.root.join(MANIFEST);
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => Manifest::decode(&read.with_context(|| format!("cannot read {}", path.display()))?)
                .map(Some)
                .with_context(|| {
                    Exit::Unwell(format!("{} cannot be used; back up to a new directory", path.display()))
                }),
        }
    }

    pub fn whole_manifest(&self) -> anyhow::Result<Manifest> {
        let missing =
            || Exit::Unwell(format!("{} has no {MANIFEST}: no backup to it has ever finished", self.root.display()));
        self.manifest()?.with_context(missing)
    }

    /// Whether the file is there, and as long as it should be.
    pub fn holds(&self, file: &RecordFile) -> bool {
        fs::metadata(self.path_of(file)).is_ok_and(|found| found.len() == file.bytes)
    }

    pub fn create(&self) -> anyhow::Result<Writer> {
        // JSON readers keep only 53 bits of a number.
        let written =
            RecordFile { id: ringwake_runtime::random() >> 11, end: Offset(0), records: 0, bytes: 0, crc32c: 0 };
        let path = self.path_of(&written);
        Ok(Writer {
            file: File::create_new(&path).with_context(|| format!("cannot create {}", path.display()))?,
            path,
            written,
        })
    }

    /// Makes `manifest` the backup.
    pub fn commit(&self, manifest: &Manifest) -> anyhow::Result<()> {
        File::open(self.root.join(RECORDS))?.sync_all()?;
        let mut file = File::create(self.root.join(NEW_MANIFEST))?;
        file.write_all(&manifest.encode()?).and_then(|()| file.sync_all()).context("cannot write the manifest")?;
        fs::rename(self.root.join(NEW_MANIFEST), self.root.join(MANIFEST))?;
        self.handle.sync_all()?;
        self.sweep(Some(manifest))
    }

    /// Removes the record files that `manifest` does not list.
    pub fn sweep(&self, manifest: Option<&Manifest>) -> anyhow::Result<()> {
        let listed: BTreeSet<_> =
            manifest.into_iter().flat_map(Manifest::files).map(|file| self.path_of(file)).collect();
        for entry in fs::read_dir(self.root.join(RECORDS))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == EXTENSION) && !listed.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    pub fn open(&self, file: &RecordFile) -> anyhow::Result<Reader> {
        let path = self.path_of(file);
        Ok(Reader {
            file: File::open(&path).with_context(|| format!("cannot read {}", path.display()))?,
            rest: Bytes::new(),
            bytes: 0,
            crc32c: 0,
        })
    }

    /// Reads every file, and names each that is not as the manifest says.
    pub fn verify(&self, manifest: &Manifest) -> anyhow::Result<()> {
        let check = |file: &RecordFile| {
            let mut reader = self.open(file)?;
            while reader.next_entries(file)?.is_some() {}
            anyhow::Ok(())
        };
        let mut damaged = 0;
        for (name, topic) in &manifest.topics {
            for (index, file) in topic
                .partitions
                .iter()
                .enumerate()
                .flat_map(|(index, partition)| partition.files.iter().map(move |file| (index, file)))
            {
                if let Err(error) = check(file) {
                    remark!("{name}-{index}, {RECORDS}/{}: {error:#}", file_name(file.id));
                    damaged += 1;
                }
            }
        }
        if damaged > 0 {
            bail!(Exit::Unwell(format!(
                "{damaged} of the backup's files are damaged or missing; `ringwake backup --full` copies them again"
            )));
        }
        Ok(())
    }
}

/// As a fetch gives them.
pub fn encode(entries: &[Entry]) -> Bytes {
    let mut bytes = BytesMut::with_capacity(entries.iter().map(|entry| entry.batch.size()).sum());
    for entry in entries {
        entry.put_prefix(&mut bytes);
        bytes.put_slice(entry.batch.body());
    }
    bytes.freeze()
}

impl Writer {
    /// Gives how many bytes that took.
    pub fn append(&mut self, entries: &[Entry]) -> anyhow::Result<u64> {
        let (bytes, written) = (encode(entries), &mut self.written);
        self.file.write_all(&bytes).with_context(|| format!("cannot write to {}", self.path.display()))?;
        written.end = entries.last().map_or(written.end, Entry::end);
        written.records += entries.iter().map(|entry| entry.batch.record_count() as u64).sum::<u64>();
        (written.bytes, written.crc32c) =
            (written.bytes + bytes.len() as u64, crc32c::crc32c_append(written.crc32c, &bytes));
        Ok(bytes.len() as u64)
    }

    pub fn finish(self) -> anyhow::Result<RecordFile> {
        self.file.sync_all().with_context(|| format!("cannot flush {}", self.path.display()))?;
        Ok(self.written)
    }
}

impl Reader {
    /// At least one batch, or `None` at the end of a file that is as `expected`.
    pub fn next_entries(&mut self, expected: &RecordFile) -> anyhow::Result<Option<Vec<Entry>>> {
        loop {
            let (held, wanted) = (self.rest.len(), READ_BYTES.max(self.rest.len()));
            let mut buffer = Vec::with_capacity(held + wanted.min(expected.bytes as usize));
            buffer.extend_from_slice(&self.rest);
            if (&self.file).take(wanted as u64).read_to_end(&mut buffer)? == 0 {
                ensure!(
                    self.bytes == expected.bytes,
                    "it has {} bytes, and should have {}",
                    self.bytes,
                    expected.bytes
                );
                ensure!(self.crc32c == expected.crc32c && held == 0, "its checksum is wrong");
                return Ok(None);
            }
            self.bytes += (buffer.len() - held) as u64;
            self.crc32c = crc32c::crc32c_append(self.crc32c, &buffer[held..]);
            let buffer = Bytes::from(buffer);
            let entries = Entry::parse_fetched(buffer.clone())?;
            self.rest = buffer.slice(entries.iter().map(|entry| entry.batch.size()).sum::<usize>()..);
            if !entries.is_empty() {
                return Ok(Some(entries));
            }
        }
    }
}
