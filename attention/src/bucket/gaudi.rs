//! Reads and writes vllm-gaudi's bucket files. Their lines are Python expressions, which are parsed, not run.

use std::{collections::BTreeSet, path::Path};

use super::{BucketSet, MAX_BUCKETS, file::parse_file};
use crate::{
    Bucket, Error, Result,
    error::{bail, ensure},
    limits::{MAX_KEYS, MAX_SEQS, MAX_TOKENS, check_bucket, check_range},
    write_atomically,
};

/// The buckets of a vllm-gaudi bucket file, whose blocks each hold `block_size` keys.
///
/// A line is `(batch size, query length, blocks)`. Each element is an integer, a list, or
/// `range(start, stop[, step])`, and the line stands for their product. Query length 1 is decode,
/// where the blocks are the whole batch's. Otherwise they are one row's cached context.
pub fn read_gaudi_file(path: impl AsRef<Path>, block_size: usize) -> Result<Vec<Bucket>> {
    check_range("block_size", block_size, 1..=MAX_KEYS)?;
    parse_file(path.as_ref(), |text| parse(text, block_size))
}

/// Writes `set` as a file that vllm-gaudi and [`read_gaudi_file`] read. Keys are rounded up to
/// whole blocks.
///
/// It gives a sentence on each thing that this form cannot hold. The file has them as comments.
pub fn write_gaudi_file(
    path: impl AsRef<Path>,
    set: &BucketSet,
    block_size: usize,
) -> Result<Vec<String>> {
    check_range("block_size", block_size, 1..=MAX_KEYS)?;
    let limits = set.limits();
    // A dense set's last resort has the keys of a whole batch, which no row of vllm-gaudi's does.
    let is_resort =
        |bucket: &Bucket| *bucket == limits && set.costs().dense && set.buckets().len() > 1;
    let buckets = Vec::from_iter(set.buckets().iter().filter(|it| it.tokens > 0 && !is_resort(it)));
    let rows =
        |bucket: &Bucket| (bucket.tokens / bucket.query_len.max(1)).clamp(1, bucket.seqs.max(1));
    let line = |bucket: &&Bucket| {
        let (rows, width) = (rows(bucket), bucket.query_len.clamp(1, bucket.tokens));
        let context =
            if width == 1 { bucket.keys } else { bucket.keys.div_ceil(rows).saturating_sub(width) };
        (width, rows, context.div_ceil(block_size))
    };

    let merged = buckets.iter().filter(|bucket| bucket.seqs > rows(bucket)).count();
    let notes = [
        Some("limits or prices: vllm-gaudi pads to a bucket by rules of its own".to_owned()),
        (merged > 0).then(|| {
            format!(
                "several sequences in a row: {merged} merged rows have a batch size of 1, and take \
                 several prompts only with vllm-gaudi's merged prefill"
            )
        }),
        set.buckets().iter().any(is_resort).then(|| {
            format!("a bucket for any step: {limits} is left out, so a larger step compiles late")
        }),
        Some(format!(
            "keys, but only blocks of {block_size}: a decode whose sequences end inside their \
             blocks needs up to one more for each"
        )),
    ];
    let notes = Vec::from_iter(
        notes.into_iter().flatten().map(|what| format!("this form cannot hold {what}")),
    );
    let mut text = String::from_iter(notes.iter().map(|note| format!("# Note: {note}.\n")));
    text += "# (batch size, query length, blocks)\n";
    for (width, rows, blocks) in BTreeSet::from_iter(buckets.iter().map(line)) {
        text += &format!("({rows}, {width}, {blocks})\n");
    }
    write_atomically(path.as_ref(), text.as_bytes()).map(|()| notes)
}

fn parse(text: &str, block_size: usize) -> Result<Vec<Bucket>> {
    let mut buckets = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let code = line.split('#').next().unwrap_or_default().trim();
        if !code.is_empty() {
            add_line(code, block_size, &mut buckets)
                .map_err(|error| Error::Invalid(format!("line {number}: {error}")))?;
        }
    }
    ensure!(!buckets.is_empty(), "the file has no line such as (1, 2048, 0), and so no bucket");
    Ok(BTreeSet::from_iter(buckets).into_iter().collect())
}

fn add_line(line: &str, block_size: usize, buckets: &mut Vec<Bucket>) -> Result<()> {
    let [batch_sizes, query_lens, blocks] = Parser { rest: line }.line()?;
    let count = [&batch_sizes, &query_lens, &blocks].map(|values| values.len() as u128);
    let total = buckets.len() as u128 + count.iter().product::<u128>();
    ensure!(
        total <= MAX_BUCKETS as u128,
        "this brings the file to {total} buckets, but the limit is {MAX_BUCKETS}"
    );
    for &rows in &batch_sizes {
        check_range("the batch size", rows, 1..=MAX_SEQS)?;
        for &query_len in &query_lens {
            check_range("the query length", query_len, 1..=MAX_TOKENS)?;
            for context in blocks.iter().map(|blocks| blocks.saturating_mul(block_size)) {
                let keys = match query_len {
                    1 => context,
                    _ => rows.saturating_mul(context.saturating_add(query_len)),
                };
                let bucket = Bucket::new(rows, rows.saturating_mul(query_len), query_len, keys);
                check_bucket(&bucket)?;
                buckets.push(bucket);
            }
        }
    }
    Ok(())
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn line(mut self) -> Result<[Vec<usize>; 3]> {
        // Python lets a tuple go without its parentheses.
        let close = if self.eat("(") { ")" } else { "" };
        let elements = self.items(close, 3, Self::element)?;
        self.eat(",");
        self.expect("")?;
        let count = elements.len();
        elements.try_into().map_err(|_| {
            let form = "batch size, query length and blocks";
            Error::Invalid(format!("the tuple has {count} elements, but must have 3: {form}"))
        })
    }

    fn element(&mut self) -> Result<Vec<usize>> {
        let values = if self.eat("[") {
            self.items("]", MAX_BUCKETS, Self::integer)?
        } else if self.eat("(") {
            self.items(")", MAX_BUCKETS, Self::integer)?
        } else if self.eat("list") {
            self.expect("(")?;
            self.expect("range")?;
            let values = self.range()?;
            self.expect(")")?;
            values
        } else if self.eat("range") {
            self.range()?
        } else {
            vec![self.integer()?]
        };
        ensure!(!values.is_empty(), "a list or a range is empty, so the line stands for no bucket");
        Ok(values)
    }

    fn range(&mut self) -> Result<Vec<usize>> {
        self.expect("(")?;
        let (start, stop, step) = match self.items(")", 3, Self::integer)?[..] {
            [stop] => (0, stop, 1),
            [start, stop] => (start, stop, 1),
            [start, stop, step] => (start, stop, step),
            _ => bail!("a range must be range(start, stop[, step])"),
        };
        ensure!(step > 0, "a range's step is 0, but must be at least 1");
        let values = (start..stop).step_by(step);
        let count = values.len();
        ensure!(count <= MAX_BUCKETS, "a range has {count} values, but the limit is {MAX_BUCKETS}");
        Ok(values.collect())
    }

    fn integer(&mut self) -> Result<usize> {
        let text = self.rest.trim_start();
        let end = text.find(|c: char| c.is_whitespace() || ",)]".contains(c)).unwrap_or(text.len());
        let value = text[..end].replace('_', "").parse();
        let value = value.map_err(|_| self.unexpected("a whole number of 0 or more"))?;
        self.rest = &text[end..];
        Ok(value)
    }

    /// At most `most` items between commas, up to `close`. A comma may follow the last.
    fn items<T>(
        &mut self,
        close: &str,
        most: usize,
        item: fn(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            ensure!(
                items.len() < most,
                "there are more than {most} elements, which is the limit here"
            );
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(close)?;
                break;
            }
        }
        Ok(items)
    }

    /// Takes `token` if it comes next. The empty token is the end of the line.
    fn eat(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start().strip_prefix(token);
        let rest = rest.filter(|rest| !token.is_empty() || rest.is_empty());
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        match (self.eat(token), token) {
            (true, _) => Ok(()),
            (false, "") => Err(self.unexpected("the end of the line")),
            (false, _) => Err(self.unexpected(&format!("{token:?}"))),
        }
    }

    fn unexpected(&self, wanted: &str) -> Error {
        let found = match self.rest.trim_start() {
            "" => "the end of the line".into(),
            rest => format!("{:?}", rest.chars().take(24).collect::<String>()),
        };
        Error::Invalid(format!("expected {wanted}, but found {found}"))
    }
}
