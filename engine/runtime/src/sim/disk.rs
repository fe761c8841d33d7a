//! What a simulated disk holds, and what it keeps when the power goes: any subset of the unflushed sectors, and any
//! subset of the name changes whose directory was not flushed.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use crate::fs::OpenMode;
use crate::platform::NameChange;

const SECTOR: usize = 512;
const ROOT: Inode = 0;

pub type Inode = usize;
/// Names that change together or not at all.
type Change = Vec<(String, Option<Inode>)>;

#[derive(Clone, Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    /// What each unflushed sector holds on the platter.
    unflushed: BTreeMap<usize, [u8; SECTOR]>,
}

#[derive(Clone, Default)]
struct Directory {
    names: BTreeMap<String, Inode>,
    flushed: BTreeMap<String, Inode>,
    unflushed: Vec<Change>,
}

#[derive(Clone)]
enum Node {
    File(Contents),
    Directory(Directory),
}

/// A disk's whole state. A test may copy one and put it back.
#[derive(Clone)]
pub struct DiskImage(Vec<Node>);

impl Default for DiskImage {
    fn default() -> Self {
        Self(vec![Node::Directory(Directory::default())])
    }
}

fn apply(names: &mut BTreeMap<String, Inode>, change: &Change) {
    for (name, inode) in change {
        match inode {
            Some(inode) => names.insert(name.clone(), *inode),
            None => names.remove(name),
        };
    }
}

impl Contents {
    pub fn write(&mut self, position: usize, bytes: &[u8]) {
        self.grow(position + bytes.len());
        for (index, sector) in bytes.chunks(SECTOR).enumerate() {
            let start = position + index * SECTOR;
            let target = &mut self.bytes[start..start + SECTOR];
            self.unflushed.entry(start).or_insert_with(|| (&*target).try_into().expect("one sector"));
            target.copy_from_slice(sector);
        }
    }

    pub fn grow(&mut self, length: usize) {
        self.bytes.resize(self.bytes.len().max(length), 0);
    }

    pub fn set_length(&mut self, length: usize) {
        self.bytes.resize(length, 0);
        self.unflushed.split_off(&length);
    }

    pub fn flush(&mut self, range: std::ops::Range<usize>) {
        self.unflushed.retain(|start, _| !range.contains(start));
    }
}

impl DiskImage {
    pub(super) fn contents(&mut self, inode: Inode) -> &mut Contents {
        match &mut self.0[inode] {
            Node::File(contents) => contents,
            Node::Directory(_) => panic!("a directory was opened as a file"),
        }
    }

    fn directory(&mut self, path: &Path) -> io::Result<&mut Directory> {
        let inode = self.find(path)?;
        match &mut self.0[inode] {
            Node::Directory(directory) => Ok(directory),
            Node::File(_) => Err(ErrorKind::NotADirectory.into()),
        }
    }

    fn find(&self, path: &Path) -> io::Result<Inode> {
        path.components().try_fold(ROOT, |inode, component| match (component, &self.0[inode]) {
            (Component::Normal(name), Node::Directory(directory)) => {
                directory.names.get(&*name.to_string_lossy()).copied().ok_or(ErrorKind::NotFound.into())
            }
            (Component::Normal(_), Node::File(_)) => Err(ErrorKind::NotADirectory.into()),
            _ => Ok(inode),
        })
    }

    fn set_names(&mut self, names: &[(&Path, Option<Inode>)]) -> io::Result<()> {
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        let change = names.iter().map(|(path, inode)| (name(path), *inode)).collect();
        let directory = self.directory(names[0].0.parent().unwrap_or(Path::new("/")))?;
        apply(&mut directory.names, &change);
        directory.unflushed.push(change);
        Ok(())
    }

    fn create(&mut self, path: &Path, node: Node) -> io::Result<Inode> {
        self.set_names(&[(path, Some(self.0.len()))])?;
        self.0.push(node);
        Ok(self.0.len() - 1)
    }

    pub(super) fn open(&mut self, path: &Path, mode: OpenMode) -> io::Result<Inode> {
        let inode = match self.find(path) {
            Err(_) if mode.creates() => self.create(path, Node::File(Contents::default()))?,
            found => found?,
        };
        if mode == OpenMode::Replace {
            self.contents(inode).set_length(0);
        }
        Ok(inode)
    }

    pub(super) fn change_names(&mut self, change: &NameChange) -> io::Result<()> {
        match change {
            NameChange::CreateDirectory(path) if self.find(path).is_ok() => Err(ErrorKind::AlreadyExists.into()),
            NameChange::CreateDirectory(path) => self.create(path, Node::Directory(Directory::default())).map(drop),
            NameChange::Rename(from, to) => self.set_names(&[(from, None), (to, Some(self.find(from)?))]),
            NameChange::RemoveFile(path) | NameChange::RemoveTree(path) | NameChange::Free(path, _) => {
                self.find(path)?;
                self.set_names(&[(path, None)])
            }
        }
    }

    pub(super) fn list(&mut self, path: &Path) -> io::Result<Vec<String>> {
        Ok(self.directory(path)?.names.keys().cloned().collect())
    }

    pub(super) fn sync_directory(&mut self, path: &Path) -> io::Result<()> {
        let directory = self.directory(path)?;
        directory.unflushed.clear();
        directory.flushed = directory.names.clone();
        Ok(())
    }

    pub(super) fn lose_power(&mut self, random: &mut fastrand::Rng) {
        for node in &mut self.0 {
            // Some files keep nothing, some nearly everything.
            let kept_share = [0.0, 0.5, 0.95, 1.0][random.usize(..4)];
            match node {
                Node::File(contents) => {
                    for (start, old) in std::mem::take(&mut contents.unflushed) {
                        if random.f64() >= kept_share {
                            contents.bytes[start..start + SECTOR].copy_from_slice(&old);
                        }
                    }
                }
                Node::Directory(directory) => {
                    for change in directory.unflushed.drain(..).filter(|_| random.f64() < kept_share) {
                        apply(&mut directory.flushed, &change);
                    }
                    directory.names = directory.flushed.clone();
                }
            }
        }
    }

    /// Every file with its content.
    pub fn files(&self) -> Vec<(PathBuf, &[u8])> {
        let (mut files, mut unvisited) = (vec![], vec![(PathBuf::from("/"), ROOT)]);
        while let Some((path, inode)) = unvisited.pop() {
            match &self.0[inode] {
                Node::File(contents) => files.push((path, &contents.bytes[..])),
                Node::Directory(directory) => {
                    unvisited.extend(directory.names.iter().map(|(name, inode)| (path.join(name), *inode)));
                }
            }
        }
        files
    }

    pub fn flip_bit(&mut self, path: &Path, bit: usize) {
        let inode = self.find(path).expect("the file exists");
        self.contents(inode).bytes[bit / 8] ^= 1 << (bit % 8);
    }

    /// Removes a file or a directory for good.
    pub fn remove(&mut self, path: &Path) {
        self.change_names(&NameChange::RemoveTree(path.into())).expect("the path exists");
        self.sync_directory(path.parent().expect("not the root")).expect("its parent exists");
    }
}
