//! The slot that each request, and each cached prefix, has in the linear layers' pools of states.

use std::collections::HashMap;

use heedful::linear::{StateBatch, StateSequence};

use super::{
    pass::Pass,
    prefixes::{Changes, Origin, Prefixes},
    schedule::Scheduled,
};

pub struct Slots<'a> {
    prefixes: &'a Prefixes,
    held: HashMap<Origin, usize>,
    free: Vec<usize>,
}

impl<'a> Slots<'a> {
    pub fn new(prefixes: &'a Prefixes) -> Self {
        Self { prefixes, held: HashMap::new(), free: Vec::new() }
    }

    /// The most that were held at once.
    pub fn peak(&self) -> usize {
        self.held.len() + self.free.len()
    }

    pub fn evict(&mut self, changes: &Changes) {
        changes.evicted.iter().for_each(|&block| self.release(Origin::Block(block)));
    }

    pub fn finish(&mut self, step: &Scheduled) {
        let finished = step.decodes.iter().chain(&step.prompts).filter(|chunk| chunk.is_last);
        finished.for_each(|chunk| self.release(Origin::Request(chunk.request)));
    }

    /// A request forks from the prefix that it resumes, and leaves its state at those that it completes.
    pub fn batch(&mut self, pass: &Pass<'_>, changes: &Changes) -> StateBatch {
        let (mut batch, [_, width], prefixes) =
            (StateBatch::new(), pass.group.shape(), self.prefixes);
        for (chunk, first) in pass.chunks() {
            let (request, own) = (chunk.request, Origin::Request(chunk.request));
            let is_resumed = changes.resumed.iter().any(|link| link.request == request);
            let from = match chunk.context {
                0 => None,
                keys if is_resumed => Some(prefixes.origin(request, keys - 1)),
                _ => Some(own),
            };
            let (from, to) = (from.map(|origin| self.slot(origin)), Some(self.slot(own)));
            let place = Some([first / width, first % width]);
            // Of blocks that end on the same page, the first keeps the state. It outlives the others.
            let stored = changes.stored.iter().filter(|link| {
                link.request == request
                    && link.keys > 0
                    && prefixes.origin(request, link.keys - 1) == Origin::Block(link.block)
            });
            let saves = stored
                .map(|link| (link.keys - chunk.context, self.slot(Origin::Block(link.block))));
            batch.push_saving(StateSequence { tokens: chunk.tokens, from, to, place }, saves);
        }
        batch
    }

    fn slot(&mut self, owner: Origin) -> usize {
        let new = self.peak();
        *self.held.entry(owner).or_insert_with(|| self.free.pop().unwrap_or(new))
    }

    fn release(&mut self, owner: Origin) {
        self.free.extend(self.held.remove(&owner));
    }
}
