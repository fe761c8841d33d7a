//! Roughly where the records lie that a pass keeps, so that it need not read the rest a second time.

use std::ops::Range;

use ringwake_wire::Offset;

const STRETCHES: i64 = 1 << 14;

#[derive(Default)]
pub struct Survivors {
    offsets: Range<Offset>,
    width: i64,
    /// Whether each stretch of `width` offsets holds any.
    stretches: Vec<bool>,
}

impl Survivors {
    pub fn within(offsets: Range<Offset>) -> Self {
        Self {
            width: (offsets.end - offsets.start).max(0) / STRETCHES + 1,
            offsets,
            stretches: vec![false; STRETCHES as usize],
        }
    }

    fn stretch_of(&self, offset: Offset) -> Option<usize> {
        self.offsets.contains(&offset).then(|| ((offset - self.offsets.start) / self.width) as usize)
    }

    pub fn note(&mut self, offset: Offset) {
        self.stretch_of(offset).inspect(|stretch| self.stretches[*stretch] = true);
    }

    pub fn note_all(&mut self, offsets: Range<Offset>) {
        (offsets.start.0..offsets.end.min(self.offsets.end).0)
            .step_by(self.width as usize)
            .for_each(|offset| self.note(Offset(offset)));
        self.note(offsets.end + -1);
    }

    /// No record from `offset` up to the one returned stays.
    pub fn next_from(&self, offset: Offset) -> Offset {
        let Some(first) = self.stretch_of(offset) else { return offset };
        let empty = self.stretches[first..].iter().take_while(|has_any| !**has_any).count();
        (self.offsets.start + (first + empty) as i64 * self.width).clamp(offset, self.offsets.end)
    }
}
