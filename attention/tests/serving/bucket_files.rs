//! vllm-gaudi's bucket files, and our own saved sets.

use std::fs;

use heedful::{
    Bucket, Result,
    bucket::{BucketSet, CostModel, read_gaudi_file, write_gaudi_file},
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
    assert_eq!(BucketSet::load(&path).unwrap(), set);

    let text = fs::read_to_string(&path).unwrap();
    let as_floats = text.replace(": 1,", ": 1.0,").replace(": 333,", ": 3.33e2,");
    fs::write(&path, as_floats).unwrap();
    assert_eq!(BucketSet::load(&path), Ok(set));
    for (from, to, cause) in [
        ("\"format_version\": 1", "\"format_version\": 2, \"new\": 0", "format_version is 2"),
        ("\"query_len\"", "\"query_length\"", "unknown field `query_length`"),
        ("\"seqs\": 7", "\"seqs\": 7.5", ".seqs is 7.5, but must be a whole number"),
        ("\"seqs\": 7", "\"seqs\": 7, \"seqs\": 8", "duplicate field `seqs`"),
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

#[test]
fn a_set_from_0_2_opens_whole() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/buckets-0.2.json");
    let set = BucketSet::load(path).unwrap();
    let shapes = [(256, 1), (1408, 1408), (2048, 2048)];
    assert_eq!(set.buckets(), shapes.map(|(tokens, len)| Bucket::new(256, tokens, len, 1_906_432)));
    assert_eq!(set.costs(), CostModel::new(1.0, 1.0 / 1536.0, 64.0).unwrap());
}

#[test]
fn a_written_gaudi_file_reads_back_and_says_what_it_lost() {
    let (decode, rectangle) = (Bucket::new(8, 8, 1, 1024), Bucket::new(2, 512, 256, 2 * 384));
    let set =
        BucketSet::builder(Bucket::new(8, 512, 512, 99_999)).costs(CostModel::default().dense());
    let set = set.buckets([decode, rectangle, Bucket::new(8, 512, 512, 600)]).build().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let notes = write_gaudi_file(&file, &set, 128).unwrap().join("\n");
    assert_eq!(
        read_gaudi_file(&file, 128).unwrap(),
        [Bucket::new(1, 512, 512, 640), rectangle, decode]
    );
    assert!(
        notes.contains("1 merged rows") && notes.contains("keys 99999) is left out"),
        "{notes}"
    );
}
