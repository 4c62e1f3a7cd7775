//! vllm-gaudi's bucket files, and our own saved sets.

use std::fs;

use heedful::{
    Bucket, Result,
    bucket::{BucketSet, CostModel, read_gaudi_file},
};

use crate::{assert_refused, ladder};

fn read(contents: impl AsRef<[u8]>) -> Result<Vec<Bucket>> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("buckets.txt");
    fs::write(&path, contents).unwrap();
    read_gaudi_file(path, 128)
}

#[test]
fn blocks_count_the_whole_batch_in_decode_and_one_row_in_prefill() {
    let expected = [Bucket::new(2, 512, 256, 2 * (256 + 3 * 128)), Bucket::new(8, 8, 1, 3 * 128)];
    assert_eq!(read("(8, 1, 3)\n(2, 256, 3)\n").unwrap(), expected);
}

#[test]
fn a_line_stands_for_the_product_of_its_lists_and_ranges() {
    let expanded = "(1, 1, 4)\n(1, 1, 8)\n(2, 1, 4)\n(2, 1, 8)";
    assert_eq!(read("([1, 2], 1, range(4, 12, 4))").unwrap(), read(expanded).unwrap());
}

#[test]
fn a_file_as_people_really_save_it_gives_the_clean_result() {
    let clean = read("([1, 2], 1024, range(0, 2))").unwrap();
    for text in [
        "\u{feff}# prefill\r\n\r\n([1, 2], 1024, range(0, 2))\r\n",
        "\t( [1,2,] ,1_024, range (2), ), # as Python allows\r(1, 1024, 0)",
        "((1, 2), 1024, list(range(0, 2, 1)))",
        "[1, 2], 1024, [0, 1]",
    ] {
        assert_eq!(read(text).unwrap(), clean, "{text:?}");
    }
    let utf16 = "\u{feff}([1, 2], 1024, [0, 1])\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(read(Vec::from_iter(utf16)).unwrap(), clean);
}

#[test]
fn a_bad_line_is_refused_with_its_number_and_cause() {
    for (line, cause) in [
        ("(1, 128)", "the tuple has 2 elements"),
        ("(1, 128, 0, 4)", "there are more than 3 elements"),
        ("(1, 128, 0", "expected \")\", but found the end of the line"),
        ("(1, 128, 0) (2, 128, 0)", "expected the end of the line"),
        ("(1, 12.5, 0)", "expected a whole number of 0 or more, but found \"12.5"),
        ("(-1, 128, 0)", "expected a whole number"),
        ("(0, 128, 0)", "the batch size is 0"),
        ("(1, 128, range(5, 5))", "a list or a range is empty"),
        ("(1, 128, range(0, 5, 0))", "a range's step is 0"),
        ("(1, 1, range(0, 1000000000))", "a range has 1000000000 values"),
        ("(range(1, 1001), range(1, 1001), range(1000))", "this brings the file to 1000000001"),
        ("(1, 1, 18446744073709551615)", "the bucket's keys is"),
    ] {
        assert_refused(
            read(format!("(1, 1, 1)\n\n{line}")),
            &format!("buckets.txt: line 3: {cause}"),
        );
    }
    assert_refused(read("# nothing\n"), "no bucket");
}

#[test]
fn a_saved_set_loads_back_equal_unless_its_version_is_another() {
    let set = BucketSet::builder(Bucket::new(7, 333, 333, 9999));
    let set = set.costs(CostModel::new(1.0, 1.0 / 24576.0, 0.1 + 0.2).unwrap().dense());
    let set = set.mixed(&ladder([64, 128]), &ladder([1000])).build().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("set.json");
    set.save(&path).unwrap();
    assert_eq!(BucketSet::load(&path), Ok(set));

    let text = fs::read_to_string(&path).unwrap();
    for (from, to, cause) in [
        ("\"format_version\": 1", "\"format_version\": 2, \"new\": 0", "format_version is 2"),
        ("\"query_len\"", "\"query_length\"", "unknown field `query_length`"),
        ("\"seqs\": 7", "\"seqs\": 7000000000", "seqs is 7000000000"),
    ] {
        fs::write(&path, text.replace(from, to)).unwrap();
        assert_refused(BucketSet::load(&path), cause);
    }
}

#[test]
fn a_set_from_0_1_opens_whole() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/buckets-0.1.json");
    let set = BucketSet::load(path).unwrap();
    assert_eq!((set.limits(), set.buckets().len()), (Bucket::new(3, 128, 128, 190), 12));
    assert_eq!(set.costs(), CostModel::new(1.0, 1.0 / 1536.0, 64.0).unwrap().dense());
    assert_eq!(set.buckets()[..2], [Bucket::new(1, 1, 1, 8), Bucket::new(1, 1, 1, 31)]);
}
