//! What each fault does. None makes an access reach further than the right call's would.

use heedful::{
    DType, KvFormat, Spec,
    backend::{AppendArgs, AttendArgs, CheckedBatch, CheckedSequence, MergeArgs, Operand},
    hal::{View, cpu::HostBuffer},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    Panics,
    RefusesSoftcap,
    RefusesAllButF16,

    WindowOffByOne,
    CausalityDropped,
    SinkCountedPerSplit,
    NanFromTheLastPage,
    WrongKvHead,
    RowLeftUnwritten,
    DependsOnBatchMates,
    WritesBetweenRows,
    IgnoresTheTokenStride,
    NeverWritesLse,
    NanBecomesZero,
    AppendIgnoresTheScale,
    MergeDropsAState,

    KeepsTheFirstLayersK,
    KeepsTheFirstLayersScale,
    KeepsTheFirstLayersSinks,

    HoldsFourKvHeads,
    ScalesAHeadOf256As128,
    Holds64Sequences,
    Holds4096Tokens,
    Holds65536Keys,
    HoldsAWindowOf4095,
    PageIdsIn16Bits,
    OffsetsIn32Bits,

    LaterRangesLoseAKey,
    WildEntriesAreClamped,
    RepeatedEntriesCancel,
    HiddenValuesAreWeighed,
    BlockLosesANan,
    I8LosesANan,
    OneListForAllHeads,
    SkipsATileThatShowsOneKey,
    SharedPrefixChangesBits,
    InvariantDecodeChangesBits,
    InvariantBitsFollowTheStoredIndex,
    ScalesOfTheFirstHead,
    NanFromAnUnusedScale,
    Q4NibblesSwapped,
    Q8AppendMissesTies,
    InfiniteLseGivesNan,
}

/// A change in the last bits, as another order of summing would make.
const LAST_BIT: f32 = 1.0 + f32::EPSILON;

/// The input that a fault has copied, to keep it or to change it.
#[derive(Default)]
pub struct Copied {
    tensor: Option<HostBuffer>,
    scale: Option<f32>,
}

type Input<'a> = Operand<View<'a>>;

impl Copied {
    /// A copy of the first bytes that it was given.
    fn first(&mut self, view: View<'_>) -> View<'_> {
        View::new(self.tensor.get_or_insert_with(|| buffer_of(view.bytes())))
    }

    /// A copy of a tensor, after `edit` on each row: once, even if the row is broadcast.
    fn edited(&mut self, input: Input<'_>, dtype: DType, edit: impl Fn(&mut [u8])) -> Input<'_> {
        let Operand { view, shape, strides } = input;
        let bytes = self.tensor.insert(buffer_of(view.bytes()));
        let [a, b, c] = [0, 1, 2].map(|i| if strides[i] == 0 { shape[i].min(1) } else { shape[i] });
        for row in (0..a * b * c).filter(|_| shape[3] > 0) {
            let start = row / c / b * strides[0] + row / c % b * strides[1] + row % c * strides[2];
            edit(&mut bytes[start * dtype.size()..][..shape[3] * dtype.size()]);
        }
        Operand { view: View::new(bytes), shape, strides }
    }
}

/// One sequence of one layer.
pub struct Launched<'a> {
    pub fault: Fault,
    pub spec: &'a Spec,
    pub batch: &'a CheckedBatch,
    pub sequence: &'a CheckedSequence,
}

impl Launched<'_> {
    /// The batch that has just this sequence.
    pub fn spoilt_batch(&self, args: &AttendArgs<'_, [u8]>) -> CheckedBatch {
        let (mut batch, mut sequence) = (self.batch.clone(), self.sequence.clone());
        let (mask, queries) = (&mut batch.mask, &mut sequence.queries.len);
        match self.fault {
            Fault::Panics => assert!(sequence.keys.len < 100, "a tile overflowed"),
            Fault::WindowOffByOne => mask.window_left = mask.window_left.map(|n| n.max(1) - 1),
            Fault::HoldsAWindowOf4095 => mask.window_left = mask.window_left.map(|n| n.min(4094)),
            Fault::CausalityDropped if mask.causal => {
                (mask.causal, sequence.keys.len) = (false, sequence.visible.end);
            }
            // The row that is alone in a last tile of 16.
            Fault::RowLeftUnwritten if *queries > 1 && *queries % 16 == 1 => *queries -= 1,
            Fault::Holds4096Tokens => *queries = (*queries).min(4096),
            Fault::Holds64Sequences if batch.sequences[..].get(64) == Some(&sequence) => {
                sequence.queries.len = 0;
            }
            Fault::Holds65536Keys if sequence.visible.contains(&65_536) => {
                (sequence.keys.len, sequence.visible.end) = (65_536, 65_536);
            }
            Fault::PageIdsIn16Bits => batch.pages.iter_mut().for_each(|page| *page %= 1 << 16),
            Fault::OffsetsIn32Bits => {
                let page_bytes = (args.k.strides[0] * self.spec.k_dtype.size()).max(1) as u32;
                batch.pages.iter_mut().for_each(|p| *p = p.wrapping_mul(page_bytes) / page_bytes);
            }
            Fault::LaterRangesLoseAKey => {
                for query in batch.key_range_starts.windows(2) {
                    let later = batch.key_ranges[query[0]..query[1]].iter_mut().skip(1);
                    later.filter(|keys| keys.len() > 1).for_each(|keys| keys.start += 1);
                }
            }
            _ => {}
        }
        let earlier = std::mem::take(&mut sequence.first_query);
        batch.key_range_starts = batch.key_range_starts.get(earlier..).unwrap_or_default().to_vec();
        batch.sequences = vec![sequence];
        batch
    }

    /// `copied` lasts from one layer to the next, until the plan is refilled.
    pub fn spoil_args<'a>(&self, args: &mut AttendArgs<'a, [u8]>, copied: &'a mut Copied) {
        let Self { spec, sequence, .. } = *self;
        match self.fault {
            Fault::KeepsTheFirstLayersK => args.k.view = copied.first(args.k.view),
            Fault::KeepsTheFirstLayersScale => args.scale = *copied.scale.get_or_insert(args.scale),
            Fault::KeepsTheFirstLayersSinks => args.sinks = args.sinks.map(|it| copied.first(it)),
            // Counting a sink once for each split of 512 keys adds the log of their number to it.
            Fault::SinkCountedPerSplit => {
                let Some(sinks) = args.sinks else { return };
                let more = (sequence.visible.len().div_ceil(512).max(1) as f32).ln();
                let sinks = copied.tensor.insert(buffer_of(sinks.bytes()));
                for sink in sinks.as_chunks_mut().0 {
                    *sink = (f32::from_le_bytes(*sink) + more).to_le_bytes();
                }
                args.sinks = Some(View::new(sinks));
            }
            Fault::WildEntriesAreClamped => {
                let clamp =
                    |entry: &mut _| *entry = i32::from_le_bytes(*entry).max(0).to_le_bytes();
                let edit = |row: &mut [u8]| row.as_chunks_mut().0.iter_mut().for_each(clamp);
                args.key_indices = args.key_indices.map(|it| copied.edited(it, DType::I32, edit));
            }
            // As in a set of bits that each entry flips.
            Fault::RepeatedEntriesCancel => {
                let edit = |row: &mut [u8]| {
                    let (entries, _) = row.as_chunks_mut::<4>();
                    let all = entries.to_vec();
                    let cancels = |entry: &&mut _| all.iter().filter(|x| x == entry).count() == 2;
                    entries.iter_mut().filter(cancels).for_each(|entry| *entry = [0xFF; 4]);
                };
                args.key_indices = args.key_indices.map(|it| copied.edited(it, DType::I32, edit));
            }
            Fault::SkipsATileThatShowsOneKey => {
                let edit = |row: &mut [u8]| {
                    let tiles = row.as_chunks_mut::<32>().0.iter_mut();
                    let shown = |tile: &[u8]| tile.iter().filter(|&&shows| shows != 0).count();
                    tiles.filter(|tile| shown(*tile) == 1).for_each(|tile| tile.fill(0));
                };
                args.mask = args.mask.map(|mask| copied.edited(mask, DType::Bool, edit));
            }
            Fault::Q4NibblesSwapped if spec.v_format == KvFormat::Q4_0 => {
                args.v = copied.edited(args.v, DType::U8, |row| {
                    let quants = row.chunks_mut(18).flat_map(|block| &mut block[2..]);
                    quants.for_each(|pair| *pair = pair.rotate_left(4));
                });
            }
            Fault::WrongKvHead => (args.k.strides[2], args.v.strides[2]) = (0, 0),
            Fault::HoldsFourKvHeads if spec.kv_heads > 4 => args.k.strides[2] = 0,
            Fault::OneListForAllHeads => args.key_indices.iter_mut().for_each(|l| l.strides[2] = 0),
            Fault::ScalesOfTheFirstHead => args.v_scales.iter_mut().for_each(|s| s.strides[2] = 0),
            Fault::IgnoresTheTokenStride => {
                args.q.strides[1] = args.q.strides[1].min(args.q.shape[2] * args.q.shape[3]);
            }
            Fault::NeverWritesLse => args.lse = None,
            Fault::ScalesAHeadOf256As128 if spec.head_dim == 256 => args.scale *= 2f32.sqrt(),
            _ if self.changes_bits() => args.scale *= LAST_BIT,
            _ => {}
        }
    }

    fn changes_bits(&self) -> bool {
        let Self { spec, batch, sequence, .. } = *self;
        let first_split = |of: &CheckedSequence| {
            batch.pages[of.pages.clone()].get(..1024usize.div_ceil(spec.page_size?))
        };
        let shares = |other| other != sequence && first_split(other) == first_split(sequence);
        match self.fault {
            Fault::DependsOnBatchMates => batch.sequences.len() > 1,
            Fault::SharedPrefixChangesBits => {
                first_split(sequence).is_some() && batch.sequences.iter().any(shares)
            }
            Fault::InvariantDecodeChangesBits => spec.invariant && sequence.queries.len == 1,
            Fault::InvariantBitsFollowTheStoredIndex => spec.invariant && sequence.k_offset != 0,
            _ => false,
        }
    }

    pub fn spoil_out(&self, args: &mut AttendArgs<'_, [u8]>) {
        let (queries, size) = (self.sequence.queries, self.spec.dtype.size());
        let Some(last_query) = queries.len.checked_sub(1) else { return };
        let [row_stride, token_stride, head_stride] = args.out.strides;
        let last_row =
            (queries.row * row_stride + (queries.start + last_query) * token_stride) * size;
        let first_row = last_row - last_query * token_stride * size;
        let (out, row_bytes) = (args.out.view.bytes_mut(), self.spec.v_head_dim * size);
        // A weight of zero on the page's last slot, where that slot should have been skipped.
        let leaks = match (self.fault, &args.v_scales) {
            (Fault::NanFromTheLastPage, _) => self.last_slot_is_nan(&args.v, self.spec.v_dtype),
            (Fault::NanFromAnUnusedScale, Some(of)) => self.last_slot_is_nan(of, DType::F32),
            (Fault::HiddenValuesAreWeighed, _) => self.has_an_infinite_value(&args.v),
            _ => false,
        };
        if leaks {
            out[first_row..][..size].fill(0xFF);
        }
        if self.fault == Fault::NanBecomesZero {
            let elements = out.as_chunks_mut().0.iter_mut();
            elements.filter(|x| f32::from_le_bytes(**x).is_nan()).for_each(|x| *x = [0; 4]);
        }
        if self.fault == Fault::WritesBetweenRows && head_stride * size > row_bytes {
            out[last_row + row_bytes] = 0;
        }
    }

    /// Whether the first element of V is infinite at a key that some query sees by position.
    fn has_an_infinite_value(&self, v: &Operand<View<'_>>) -> bool {
        let (CheckedSequence { keys, visible, pages, .. }, dtype) =
            (self.sequence, self.spec.v_dtype);
        visible.clone().any(|key| {
            let [row, token] = self.spec.page_size.map_or([keys.row, keys.start + key], |size| {
                let column = pages.start + key / size - visible.start / size;
                [self.batch.pages[column] as usize, key % size]
            });
            let at = (row * v.strides[0] + token * v.strides[1]) * dtype.size();
            dtype.decode_all(&v.view.bytes()[at..][..dtype.size()])[0].is_infinite()
        })
    }

    fn last_slot_is_nan(&self, cache: &Operand<View<'_>>, dtype: DType) -> bool {
        let Some(&page) = self.batch.pages[self.sequence.pages.clone()].last() else {
            return false;
        };
        let element = page as usize * cache.strides[0] + (cache.shape[1] - 1) * cache.strides[1];
        dtype.decode_all(&cache.view.bytes()[element * dtype.size()..][..dtype.size()])[0].is_nan()
    }
}

impl Fault {
    pub fn refusal(self, spec: &Spec) -> Option<&'static str> {
        match self {
            Self::RefusesSoftcap if spec.softcap => Some("there is no tanh"),
            Self::RefusesAllButF16 if spec.dtype != DType::F16 => Some("only f16 is built"),
            _ => None,
        }
    }

    pub fn spoil_append<'a>(
        self,
        spec: &Spec,
        args: &mut AppendArgs<'a, [u8]>,
        new: &'a mut Copied,
    ) {
        // An append does not know whether it is of K or of V, but its shapes tell its format.
        let holds = |format: KvFormat| args.cache.shape[3] == format.stored_len(args.new.shape[3]);
        let (is_q4_0, is_q8_0) = (holds(KvFormat::Q4_0), holds(KvFormat::Q8_0));
        let is_i8 = args.scales.is_some() && [spec.k_dtype, spec.v_dtype] == [DType::I8; 2];
        match self {
            _ if self == Self::BlockLosesANan && is_q4_0 || self == Self::I8LosesANan && is_i8 => {
                args.new = new.edited(args.new, spec.dtype, |row| {
                    let elements = row.chunks_exact_mut(spec.dtype.size());
                    elements
                        .filter(|x| spec.dtype.decode_all(x)[0].is_nan())
                        .for_each(|x| x.fill(0));
                });
            }
            Self::AppendIgnoresTheScale => args.scale = 1.0,
            Self::Q8AppendMissesTies if is_q8_0 => args.scale *= LAST_BIT,
            _ => {}
        }
    }

    pub fn spoil_merge<'a>(self, args: &mut MergeArgs<'a, [u8]>, lses: &'a mut Copied) {
        match self {
            Self::MergeDropsAState if args.outs.shape[0] > 2 => {
                (args.outs.shape[0], args.lses.shape[0]) = (2, 2);
            }
            Self::InfiniteLseGivesNan => {
                args.lses = lses.edited(args.lses, DType::F32, |lse| {
                    if *lse == f32::INFINITY.to_le_bytes() {
                        lse.copy_from_slice(&f32::NAN.to_le_bytes());
                    }
                });
            }
            _ => {}
        }
    }
}

fn buffer_of(bytes: &[u8]) -> HostBuffer {
    let mut buffer = HostBuffer::zeroed(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}
