//! Takes a block's panels of rows through its leaves, whatever engine multiplies them.
//!
//! A panel's queries are loaded at its first leaf, and its results written at its last, so a short
//! prompt or a narrow window passes through the nearest cache just once. Meanwhile, what the next
//! leaf will read is prefetched.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{
    Spec,
    cpu::{
        call::Call,
        leaf::{LEAF_KEYS, Leaf, Slots, list::Room, span, walk::Walk},
        lookahead::{self, Lookahead, Queue},
        query::Query,
        results::Results,
        schedule::Share,
        simd::Simd,
        workspace::Workspace,
    },
};

/// The leaves that share a softmax.
pub type Branch<'a, const N: usize> = [Leaf<'a>; N];

/// Some consecutive rows of one KV head.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    /// Its place among the panels that the engine has room for.
    pub index: usize,
    pub kv_head: usize,
    /// Where its rows start among those of a leaf.
    pub first_row: usize,
    pub queries: &'a [Query],
}

impl Panel<'_> {
    /// The slots of `leaf` that each of its rows sees.
    #[inline(always)]
    pub fn rows<'l>(&self, leaf: &'l Leaf<'_>) -> &'l [Slots] {
        &leaf.rows[self.first_row..][..self.queries.len()]
    }
}

/// The arithmetic of prefill, which takes `N` leaves at a time. `seen` has the slots of each that
/// some row of a panel sees.
pub trait Engine<const N: usize> {
    const PANEL_ROWS: usize;

    /// About how many steps of prefetching [`stage`](Self::stage) takes.
    fn steps_to_stage(branch: &Branch<'_, N>) -> usize;

    /// The same for [`attend`](Self::attend).
    fn steps_to_attend(spec: &Spec, seen: &[Slots; N]) -> usize;

    /// Lays out one head of the keys and values that are seen.
    fn stage(&mut self, call: &Call<'_>, branch: &Branch<'_, N>, ahead: &mut Lookahead<'_>);

    /// Lays out a panel's queries.
    fn load(&mut self, call: &Call<'_>, panel: &Panel<'_>);

    /// Adds the staged branch to a panel that has been loaded.
    fn attend(
        &mut self,
        call: &Call<'_>,
        panel: &Panel<'_>,
        branch: (&Branch<'_, N>, &[Slots; N]),
        ahead: &mut Lookahead<'_>,
    );

    /// Writes a panel's results, and leaves its place free.
    fn store(&mut self, panel: &Panel<'_>, results: &mut Results<'_>);
}

/// How far one panel has come.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Progress {
    /// No row sees a key from here on.
    end: usize,
    is_loaded: u32,
    /// Whether it has been given its last branch.
    is_ending: u32,
}

pub struct Buffers<'a, const N: usize> {
    queries: &'a mut [Query],
    branches: [Branch<'a, N>; 2],
    ahead: &'a mut [lookahead::Row],
    progress: &'a mut [Progress],
    /// For each panel of one head, what it sees of each leaf of the current branch.
    seen: &'a mut [[Slots; N]],
    list: Room<'a>,
}

impl<'a, const N: usize> Buffers<'a, N> {
    pub fn new(workspace: &mut Workspace<'a>, spec: &Spec, rows: usize, panels: usize) -> Self {
        Self {
            queries: workspace.take(rows),
            branches: [(); 2].map(|()| [(); N].map(|()| Leaf::new(workspace, rows))),
            // K, V and their scales, then two heads' queries and one's results.
            ahead: workspace.take(4 * N * LEAF_KEYS + 3 * rows),
            progress: workspace.take(panels),
            seen: workspace.take(panels * N).as_chunks_mut().0,
            list: Room::new(workspace, spec),
        }
    }
}

/// Attends for `share`, on the engine that `engine` makes for a number of panels.
pub fn run<'a, S: Simd, E: Engine<N>, const N: usize>(
    simd: S,
    (call, share): (&'a Call<'a>, &Share<'a>),
    mut workspace: Workspace<'a>,
    results: &mut Results<'_>,
    engine: impl FnOnce(&mut Workspace<'a>, usize) -> E,
) {
    let (Share { item, kv_heads }, rows) = (share, share.item.rows.len());
    let at_once = call.schedule.blocking.heads_at_once(rows, E::PANEL_ROWS).min(kv_heads.len());
    let panels = at_once * rows.div_ceil(E::PANEL_ROWS);
    let engine = engine(&mut workspace, panels);
    let Buffers { queries, branches: [mut branch, mut next], ahead, progress, seen, list } =
        Buffers::new(&mut workspace, call.spec, rows, panels);
    Query::fill(queries, call, call.schedule.work.rows(item), &Walk::keys_of(call, item));
    let (queries, heads) = (&*queries, 0..0);
    let walk = Walk::new(call, item, queries, kv_heads.start, list);
    let newest_head = kv_heads.start;
    let mut sweep =
        Sweep { call, queries, engine, heads, progress, seen, newest_head, has_q_ahead: false };

    let heads_from = |first: usize| first..kv_heads.end.min(first + at_once);
    let mut heads = heads_from(kv_heads.start);
    let mut has_branch = walk.first(simd, &heads, &mut branch);
    while !heads.is_empty() {
        let later = heads_from(heads.end);
        let first_of_later = |branch: &mut _| !later.is_empty() && walk.first(simd, &later, branch);
        sweep.start(heads.clone());
        has_branch = has_branch || first_of_later(&mut branch);
        while has_branch && heads.contains(&branch[0].kv_head) {
            has_branch = walk.after(simd, &heads, &branch, &mut next) || first_of_later(&mut next);
            let next_branch = has_branch.then_some(&next);
            let mut ahead =
                sweep.look_at(&walk, (&branch, next_branch), results, Queue::new(ahead));
            sweep.attend(&branch, results, &mut ahead);
            std::mem::swap(&mut branch, &mut next);
        }
        sweep.finish(results);
        heads = later;
    }
}

struct Sweep<'a, E, const N: usize> {
    call: &'a Call<'a>,
    /// The rows of one KV head.
    queries: &'a [Query],
    engine: E,
    /// The KV heads that the engine's panels are of.
    heads: Range<usize>,
    progress: &'a mut [Progress],
    seen: &'a mut [[Slots; N]],
    /// The last KV head that has been come to.
    newest_head: usize,
    /// Whether the queries that the current branch loads have been prefetched.
    has_q_ahead: bool,
}

impl<'a, E: Engine<N>, const N: usize> Sweep<'a, E, N> {
    #[inline(always)]
    fn panels(&self, kv_head: usize) -> impl Iterator<Item = Panel<'a>> + use<'a, E, N> {
        let panels = self.queries.chunks(E::PANEL_ROWS);
        let first = (kv_head - self.heads.start) * panels.len();
        panels.enumerate().map(move |(index, queries)| Panel {
            index: first + index,
            kv_head,
            first_row: index * E::PANEL_ROWS,
            queries,
        })
    }

    fn start(&mut self, heads: Range<usize>) {
        self.heads = heads;
        let panels = self.queries.chunks(E::PANEL_ROWS).cycle();
        for (progress, queries) in self.progress.iter_mut().zip(panels) {
            let end = queries.iter().fold(0, |end, query| query.keys().end.max(end));
            *progress = Progress { end, ..Progress::zeroed() };
        }
    }

    /// Notes what each panel sees of `branch`, and gives what is to be prefetched meanwhile.
    fn look_at<'q>(
        &mut self,
        walk: &Walk<'_>,
        (branch, next): (&Branch<'_, N>, Option<&Branch<'_, N>>),
        results: &Results<'_>,
        mut queue: Queue<'q>,
    ) -> Lookahead<'q> {
        let (call, mut steps) = (self.call, E::steps_to_stage(branch));
        for (panel, seen) in self.panels(branch[0].kv_head).zip(&mut *self.seen) {
            *seen = seen_by(&panel, branch);
            if *seen == [0; N] {
                continue;
            }
            steps += E::steps_to_attend(call.spec, seen);
            let progress = &mut self.progress[panel.index];
            progress.is_ending = walk.is_last(&branch[N - 1], progress.end).into();
            if progress.is_loaded == 0 && !self.has_q_ahead {
                queue_q(&mut queue, call, &panel);
            }
            if progress.is_ending != 0 {
                let destination = |query| results.destination(query, panel.kv_head);
                let starts = panel.queries.iter().map(|query| destination(query).0);
                queue.extend(starts, destination(&panel.queries[0]).1);
            }
        }
        let Some(next) = next else { return queue.paced(steps) };
        // On tiles, a panel takes about as long over a branch as memory does over a leaf.
        let leaves = next.iter().filter(|leaf| leaf.seen != 0);
        leaves
            .take(self.queries.len().div_ceil(E::PANEL_ROWS))
            .for_each(|leaf| queue_keys(&mut queue, call, leaf));
        self.has_q_ahead = next[0].kv_head > self.newest_head;
        if self.has_q_ahead {
            self.newest_head = next[0].kv_head;
            let loaded =
                self.panels(self.newest_head).filter(|panel| seen_by(panel, next) != [0; N]);
            loaded.for_each(|panel| queue_q(&mut queue, call, &panel));
        }
        queue.paced(steps)
    }

    fn attend(
        &mut self,
        branch: &Branch<'_, N>,
        results: &mut Results<'_>,
        ahead: &mut Lookahead<'_>,
    ) {
        self.engine.stage(self.call, branch, ahead);
        for (panel, seen) in self.panels(branch[0].kv_head).zip(&*self.seen) {
            if *seen == [0; N] {
                continue;
            }
            let progress = &mut self.progress[panel.index];
            if std::mem::replace(&mut progress.is_loaded, 1) == 0 {
                self.engine.load(self.call, &panel);
            }
            self.engine.attend(self.call, &panel, (branch, seen), ahead);
            if progress.is_ending != 0 {
                self.engine.store(&panel, results);
            }
        }
    }

    /// Writes the results of the panels that did not see their last branch, or any.
    fn finish(&mut self, results: &mut Results<'_>) {
        for kv_head in self.heads.clone() {
            for panel in self.panels(kv_head) {
                if self.progress[panel.index].is_ending == 0 {
                    self.engine.store(&panel, results);
                }
            }
        }
    }
}

#[inline(always)]
fn seen_by<const N: usize>(panel: &Panel<'_>, branch: &Branch<'_, N>) -> [Slots; N] {
    branch.each_ref().map(|leaf| match leaf.seen {
        0 => 0,
        _ => panel.rows(leaf).iter().fold(0, |seen, slots| seen | slots),
    })
}

#[inline(always)]
fn queue_q(queue: &mut Queue<'_>, call: &Call<'_>, panel: &Panel<'_>) {
    let (start, layout) = (call.q.bytes.as_ptr().addr(), call.q.layout);
    let address = |query: &Query| start + layout.offset(query.index(call, panel.kv_head));
    queue.extend(panel.queries.iter().map(address), layout.row_bytes);
}

#[inline(always)]
fn queue_keys(queue: &mut Queue<'_>, call: &Call<'_>, leaf: &Leaf<'_>) {
    for (tensor, table) in [(&call.k, &leaf.table().k), (&call.v, &leaf.table().v)] {
        for (part, rows) in [tensor.rows, tensor.scales].into_iter().enumerate() {
            let start = rows.bytes.as_ptr().addr() + rows.layout.offset([0, 0, leaf.kv_head]);
            if rows.layout.row_bytes > 0 {
                let starts = table[span(leaf.seen, 1)].iter().map(|offsets| start + offsets[part]);
                queue.extend(starts, rows.layout.row_bytes);
            }
        }
    }
}
