//! Prefill's engine on tiles, and which sequences gain by it.

use heedful_hal::cpu::{Block, CpuSource, Products, SimdLevel};

use super::{
    attend::{Pass, Scratch},
    scheme::{Scheme, parts},
    staging::Staging,
    tile::{BRANCH_LEAVES, Branch, LEAF_BLOCKS, Operand, PANEL_ROWS, STEP},
    unit::Unit,
    vectors::Vectors,
};
use crate::{
    KernelKey, Phase, Spec,
    cpu::{
        blocking::Shape,
        call::Call,
        format::padded_vectors,
        leaf::{LEAF_KEYS, Slots},
        lookahead::Lookahead,
        prefill::{
            self,
            sweep::{self, Engine, Panel},
        },
        product::{Product, Single, x86::Avx512Bf16},
        results::Results,
        schedule::Share,
        share,
        simd::{
            Simd,
            avx512::{Avx512, Vector},
            lanes,
        },
        tree::{Adjacent, State, Strides, Trees},
        workspace::Workspace,
    },
};

pub fn shape(spec: &Spec) -> Shape {
    let most_rows = Scheme::of(spec).fewest_rows() - 1;
    Shape {
        panel_rows: PANEL_ROWS,
        softmax_keys: BRANCH_LEAVES * LEAF_KEYS,
        most_decode_rows: most_rows.min(16),
        most_decode_rows_if_long: most_rows,
    }
}

pub fn source(key: &KernelKey) -> Option<CpuSource> {
    Products::Amx.is_available(SimdLevel::Avx512).then(|| {
        let (spec, rows) = (&key.spec, key.tile.rows);
        let bytes = Workspace::measure(|workspace| {
            let panels = rows.div_ceil(PANEL_ROWS);
            Buffers::new(workspace, spec, panels);
            sweep::Buffers::<BRANCH_LEAVES>::new(workspace, spec, rows, panels);
        });
        // SAFETY: a program is run only on the blocks of its own launch.
        let run = |block: Block<'_>| unsafe { share::run(block, Phase::Prefill, attend) };
        CpuSource::new(run, bytes.max(prefill::workspace_bytes::<Avx512>(key)))
    })
}

fn attend<'a>(
    call: &'a Call<'a>,
    share: &Share<'a>,
    workspace: Workspace<'a>,
    results: &mut Results<'_>,
) {
    if !gains_by_tiles(call, share) {
        return prefill::attend::<Avx512, Single<Avx512>>(call, share, workspace, results);
    }
    let simd = Avx512::token();
    let ops = Vectors(simd, Avx512Bf16::detect(simd).expect("it was detected to compile"));
    let engine = |workspace: &mut _, panels| Tiles {
        ops,
        // SAFETY: `source` found that there are tiles, and no other unit is made during a block.
        unit: unsafe { Unit::new() },
        buffers: Buffers::new(workspace, call.spec, panels),
    };
    sweep::run(simd, (call, share), workspace, results, engine);
}

/// Decodes keep decode's bits, and a short prompt would leave most of each tile empty.
///
/// Sequences that share a prefix have long contexts, and so all give the same answer.
fn gains_by_tiles(call: &Call<'_>, Share { item, .. }: &Share<'_>) -> bool {
    let (schedule, scheme) = (call.schedule, Scheme::of(call.spec));
    let row = schedule.work.rows(item).next().expect("an item has rows");
    let (rows, keys) = schedule.blocking.rows_and_keys(&call.batch.sequences[row.sequence]);
    item.job.phase == Phase::Prefill && rows >= scheme.fewest_rows() && keys >= scheme.fewest_keys()
}

struct Buffers<'a> {
    staging: Staging<'a>,
    q: &'a mut [Operand],
    /// The operands of one panel of `q`.
    panel_len: usize,
    scratch: Scratch<'a>,
    /// The sums of 16 rows, as [`Results`] takes them.
    by_rows: &'a mut [Vector],
    trees: Trees<'a, Avx512>,
}

impl<'a> Buffers<'a> {
    fn new(workspace: &mut Workspace<'a>, spec: &Spec, panels: usize) -> Self {
        let scheme = Scheme::of(spec);
        let panel_len = spec.head_dim.div_ceil(STEP) * parts(scheme.scores())[1];
        Self {
            q: workspace.take(panels * panel_len),
            panel_len,
            staging: Staging::new(workspace, spec, scheme),
            scratch: Scratch::new(workspace),
            by_rows: workspace.take(16 * (1 + padded_vectors::<Avx512>(spec.v_head_dim))),
            trees: Trees::new(workspace, [panels, PANEL_ROWS, spec.v_head_dim], Adjacent::Lanes),
        }
    }
}

struct Tiles<'a> {
    ops: Vectors,
    unit: Unit,
    buffers: Buffers<'a>,
}

impl Engine<BRANCH_LEAVES> for Tiles<'_> {
    const PANEL_ROWS: usize = PANEL_ROWS;

    /// Staging does its own prefetching, a block ahead.
    fn steps_to_stage(_: &Branch<'_>) -> usize {
        0
    }

    fn steps_to_attend(spec: &Spec, seen: &[Slots; BRANCH_LEAVES]) -> usize {
        let steps = spec.head_dim.div_ceil(STEP) + spec.v_head_dim.div_ceil(STEP);
        blocks_where(seen, |slots| slots != 0).count_ones() as usize * steps
    }

    fn stage(&mut self, call: &Call<'_>, branch: &Branch<'_>, _: &mut Lookahead<'_>) {
        self.buffers.staging.fill(self.ops, call, branch);
    }

    fn load(&mut self, call: &Call<'_>, panel: &Panel<'_>) {
        let Buffers { staging, q, panel_len, .. } = &mut self.buffers;
        staging.load(self.ops, call, panel, &mut q[panel.index * *panel_len..][..*panel_len]);
    }

    fn attend(
        &mut self,
        call: &Call<'_>,
        &panel: &Panel<'_>,
        (branch, seen): (&Branch<'_>, &[Slots; BRANCH_LEAVES]),
        ahead: &mut Lookahead<'_>,
    ) {
        let Self { ops, unit, buffers: Buffers { staging, q, panel_len, scratch, trees, .. } } =
            self;
        let seen_by_all = branch.each_ref().map(|leaf| match leaf.seen {
            0 => 0,
            _ => panel.rows(leaf).iter().fold(Slots::MAX, |all, slots| all & slots),
        });
        let pass = Pass {
            ops: *ops,
            call,
            branch,
            staging,
            panel,
            q: &q[panel.index * *panel_len..][..*panel_len],
            seen: blocks_where(seen, |slots| slots != 0),
            solid: blocks_where(&seen_by_all, |slots| slots == u32::MAX),
        };
        let (rows, number) = (panel.queries.len(), branch[0].number / BRANCH_LEAVES);
        pass.attend(unit, scratch, trees.begin(ops.0, panel.index, rows, number), ahead);
        trees.commit(ops.0, panel.index, rows, number);
    }

    /// The panel's state has its rows in the lanes, so it is transposed first.
    fn store(
        &mut self,
        &Panel { index, kv_head, queries, .. }: &Panel<'_>,
        results: &mut Results<'_>,
    ) {
        let (ops, Buffers { trees, by_rows, .. }) = (self.ops, &mut self.buffers);
        let state = trees.finish(ops.0, index, queries.len());
        let halves =
            state.maxima.chunks_exact_mut(16).zip(state.sums.chunks_exact(state.strides.row));
        ops.enter(
            #[inline(always)]
            move || {
                for (queries, (maxima, sums)) in queries.chunks(16).zip(halves) {
                    let (totals, values) =
                        by_rows.as_chunks_mut().0.split_first_mut().expect("it has totals");
                    for (to, &total) in totals.iter_mut().zip(lanes(&sums[..1])) {
                        *to = ops.0.select_lanes(1, ops.0.splat(total), ops.0.zero());
                    }
                    for (to, from) in values.iter_mut().zip(sums[1..].as_chunks().0) {
                        *to = ops.transpose(from);
                    }
                    let strides = Strides { row: 1, vector: 16 };
                    let state = State { maxima, sums: by_rows, strides };
                    for (row, query) in queries.iter().enumerate() {
                        results.write(ops.0, (query, kv_head), (&state, row));
                    }
                }
            },
        );
    }
}

/// A bit for each block of a branch, set where its slots meet `test`.
fn blocks_where(leaves: &[Slots; BRANCH_LEAVES], test: impl Fn(u32) -> bool) -> u32 {
    let blocks = bytemuck::cast_ref::<_, [u32; BRANCH_LEAVES * LEAF_BLOCKS]>(leaves);
    blocks.iter().rfold(0, |bits, &slots| bits << 1 | u32::from(test(slots)))
}
