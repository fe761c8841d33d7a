//! Removing files without holding up the disk. Where freed space is discarded, a gigabyte freed at once stops every
//! flush for almost half a second.
#![allow(clippy::disallowed_methods)]

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

const STEP_BYTES: u64 = 8 << 20;
/// How many times as long as a step took the disk is then left to others.
const PAUSE_FACTOR: u32 = 3;

pub fn free(path: &Path, leisure: Duration) -> io::Result<()> {
    let deadline = Instant::now() + leisure;
    if !fs::symlink_metadata(path)?.is_dir() {
        return free_file(path, deadline);
    }
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            free_file(&entry.path(), deadline)?;
        }
    }
    fs::remove_dir_all(path)
}

/// The name goes at once, and the space a step at a time.
fn free_file(path: &Path, deadline: Instant) -> io::Result<()> {
    let file = OpenOptions::new().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    fs::remove_file(path)?;
    let Ok(file) = file else { return Ok(()) };
    let found = file.metadata()?;
    // Another name for it may be somebody's copy.
    let steps = if found.nlink() == 0 { found.len() / STEP_BYTES } else { 0 };
    for step in (0..steps).rev() {
        let began = Instant::now();
        if file.set_len(step * STEP_BYTES).is_err() {
            break;
        }
        std::thread::sleep((began.elapsed() * PAUSE_FACTOR).min(deadline.saturating_duration_since(began)));
    }
    Ok(())
}

#[test]
fn a_file_with_another_name_keeps_its_content() {
    let directory = tempfile::tempdir().unwrap();
    let [tree, copy] = ["tree", "copy"].map(|name| directory.path().join(name));
    fs::create_dir(&tree).unwrap();
    for name in ["linked", "alone"] {
        fs::File::create(tree.join(name)).unwrap().set_len(3 * STEP_BYTES).unwrap();
    }
    fs::hard_link(tree.join("linked"), &copy).unwrap();
    free(&tree, Duration::ZERO).unwrap();
    assert_eq!((tree.exists(), fs::metadata(copy).unwrap().len()), (false, 3 * STEP_BYTES));
}
