//! The last offset of each key, in bounded memory.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use ringwake_runtime::random;
use ringwake_wire::Offset;
use siphasher::sip128::SipHasher13;

/// Growing one large table would hold the shard up, and need half its size again while it moves.
const TABLES: usize = 64;
/// An entry with its control byte, in a table that has just doubled.
const BYTES_PER_KEY: usize = 2 * (size_of::<(Digest, Offset)>() + 1) * 8 / 7;

type Digest = (u64, u64);

/// Keys are known by 128 bits of a hash with a secret seed, so no client can make two collide.
pub struct LastOffsets {
    hasher: SipHasher13,
    tables: Vec<HashTable<(Digest, Offset)>>,
    room: usize,
}

impl LastOffsets {
    pub fn new(max_bytes: usize) -> Self {
        let hasher = SipHasher13::new_with_keys(random(), random());
        Self { hasher, tables: vec![HashTable::new(); TABLES], room: (max_bytes / BYTES_PER_KEY).max(1) }
    }

    /// False, with nothing changed, if the key is new and there is no room.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let digest = self.hasher.hash(key).as_u64();
        let table = &mut self.tables[digest.1 as usize % TABLES];
        match table.entry(digest.0, |(other, _)| *other == digest, |(other, _)| other.0) {
            Entry::Occupied(mut known) => known.get_mut().1 = offset,
            Entry::Vacant(_) if self.room == 0 => return false,
            Entry::Vacant(new) => {
                new.insert((digest, offset));
                self.room -= 1;
            }
        }
        true
    }

    /// The last offset of every key, some at a time.
    pub fn offsets(&self) -> impl Iterator<Item = impl Iterator<Item = Offset>> {
        self.tables.iter().map(|table| table.iter().map(|(_, offset)| *offset))
    }

    pub fn get(&self, key: &[u8]) -> Option<Offset> {
        let digest = self.hasher.hash(key).as_u64();
        self.tables[digest.1 as usize % TABLES].find(digest.0, |(other, _)| *other == digest).map(|(_, offset)| *offset)
    }
}
