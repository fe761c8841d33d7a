//! Counts the memory that a shard's log tails keep alive. A batch is a slice of a socket buffer, so the count is of
//! whole buffers.

use std::collections::BTreeMap;

use ringwake_wire::batch::Entry;

#[derive(Default)]
pub struct CacheUse {
    /// How many cached entries each buffer holds, by its address.
    entries_in: BTreeMap<usize, usize>,
    bytes: usize,
}

impl CacheUse {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, entry: &Entry) {
        let backing = entry.batch.backing();
        let count = self.entries_in.entry(backing.address).or_default();
        self.bytes += size_of::<Entry>() + if *count == 0 { backing.size } else { 0 };
        *count += 1;
    }

    pub fn remove(&mut self, entry: &Entry) {
        let backing = entry.batch.backing();
        let count = self.entries_in.get_mut(&backing.address).expect("the entry was added");
        *count -= 1;
        self.bytes -= size_of::<Entry>();
        if *count == 0 {
            self.entries_in.remove(&backing.address);
            self.bytes -= backing.size;
        }
    }
}
