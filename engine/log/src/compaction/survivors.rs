//! Roughly where the records lie that a pass keeps, so that it need not read the rest a second time, and
//! the followers need not read the rest at all.

use std::ops::Range;

use ringwake_wire::Offset;
use serde::{Deserialize, Serialize};

const STRETCHES: i64 = 1 << 12;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Survivors {
    offsets: Range<Offset>,
    width: i64,
    /// Whether each stretch of `width` offsets holds any.
    stretches: Vec<bool>,
}

impl Survivors {
    pub(super) fn within(offsets: Range<Offset>) -> Self {
        let count = (offsets.end - offsets.start).max(0);
        let width = count / STRETCHES + 1;
        Self { offsets, width, stretches: vec![false; (count / width + 1) as usize] }
    }

    pub fn offsets(&self) -> &Range<Offset> {
        &self.offsets
    }

    /// The pass stopped short, here.
    pub(super) fn end_at(&mut self, end: Offset) {
        self.offsets.end = end;
    }

    fn stretch_of(&self, offset: Offset) -> Option<usize> {
        self.offsets.contains(&offset).then(|| ((offset - self.offsets.start) / self.width) as usize)
    }

    pub(super) fn note(&mut self, offset: Offset) {
        self.stretch_of(offset).inspect(|stretch| self.stretches[*stretch] = true);
    }

    pub(super) fn note_all(&mut self, offsets: Range<Offset>) {
        (offsets.start.0..offsets.end.min(self.offsets.end).0)
            .step_by(self.width as usize)
            .for_each(|offset| self.note(Offset(offset)));
        self.note(offsets.end + -1);
    }

    /// No record from `offset` up to the one returned stays.
    pub(super) fn next_from(&self, offset: Offset) -> Offset {
        let Some(first) = self.stretch_of(offset) else { return offset };
        let empty = self.stretches[first..].iter().take_while(|has_any| !**has_any).count();
        (self.offsets.start + (first + empty) as i64 * self.width).clamp(offset, self.offsets.end)
    }
}
