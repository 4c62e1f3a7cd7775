"""The comparison's arithmetic and reports, which need none of the peers."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

from comparison import ComparisonError, chart, huge_pages, report
from comparison.results import PeerTime, Results, Row
from comparison.workload import Workload

FIELDS = {"name": "w", "q_heads": 2, "kv_heads": 1, "head_dim": 8, "v_head_dim": 8, "dtype": "f16"}
FIELDS |= {"kv_dtype": "f16", "causal": True, "seqs": [[1, 9]], "mask": False}
FIELDS |= dict.fromkeys(["window_left", "window_right", "chunk", "key_ranges", "key_lists"])


def workload(**fields):
    return Workload(**FIELDS | fields)


def results():
    slow, fast = PeerTime("pytorch", "f16", [30]), PeerTime("pytorch", "f32", [9, 8])
    win = Row("mine", "a <win>", [2, 1], [slow, fast, PeerTime("ggml", "f16", [10])])
    loss = Row("mine", "loss", [4, 5], [PeerTime("ggml", "f32", [2, 3])])
    return Results("a CPU", {"pytorch": "1", "ggml": "2"}, 2, [win, loss])


def test_windows_and_chunks_hide_the_keys_that_they_hide_in_heedful():
    assert workload(window_left=2).visible_keys(99, 100) == range(97, 100)
    assert workload(chunk=4).visible_keys(9, 10) == range(8, 10)


def test_only_blocks_ranges_and_lists_that_a_peer_is_given_are_compared():
    for fields, obstacle in [
        ({"kv_dtype": "q4_0", "beside": "other"}, None),
        ({"kv_dtype": "i8"}, "kv_dtype"),
        ({"kv_dtype": "q8_0", "mask": {"block": 4}}, "mask"),
        ({"key_ranges": {"spans": []}}, "key_ranges"),
        ({"softcap": 30}, "softcap"),
        ({"v_head_dim": 4}, "v_head_dim"),
        ({"seqs": [[2, 1]]}, "more new tokens than keys"),
        ({"key_lists": {"count": 2}, "key_ranges": {"window": 4}}, None),
        ({"mask": True}, "mask"),
        ({"operation": "delta_rule", "head_map": "grouped", "normalize_qk": True}, None),
        ({"operation": "delta_rule", "head_map": "tiled"}, "head_map"),
        ({"an_option_of_tomorrow": 1}, "an_option_of_tomorrow"),
    ]:
        assert workload(**fields).obstacle() == obstacle


def test_results_that_release_0_1_saved_load_whole_and_own_up_to_their_pages():
    path = Path(__file__).with_name("results-0.1.json")
    loaded, saved = Results.load(path), json.loads(path.read_text())
    assert (loaded.machine, loaded.versions) == (saved["machine"], saved["versions"])
    for row, was in zip(loaded.rows, saved["rows"], strict=True):
        assert asdict(row) == was | {"in_huge_pages_ms": []}
    assert "Only Heedful has huge pages" in report.table(loaded)


def test_results_that_release_0_2_saved_load_whole():
    path = Path(__file__).with_name("results-0.2.json")
    assert {"format_version": 1} | asdict(Results.load(path)) == json.loads(path.read_text())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has transparent huge pages")
def test_huge_pages_are_turned_off_for_every_process_that_is_started():
    huge_pages.allow(False)
    status = subprocess.check_output(["cat", "/proc/self/status"], text=True)
    huge_pages.allow(True)
    assert "THP_enabled:\t0" in status


def test_the_ratio_sets_our_best_round_against_the_best_form_of_any_peer():
    win, loss, mean = map(json.loads, report.json_lines(results()).splitlines())
    assert (win["ratio"], win["fastest_form"], loss["ratio"]) == (8, "f32", 0.5)
    assert loss["peers_ms"] == {"pytorch": None, "ggml": 2}
    assert mean == {"group": "mine", "geometric_mean": pytest.approx(2), "lowest": 0.5}


def test_losses_appear_in_the_table_and_in_the_chart(tmp_path):
    assert "0.50x" in report.table(results())
    chart.draw(results(), tmp_path / "chart.svg")
    words = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"a <win>", "8.00x", "loss", "0.50x"} <= set(words)


def test_saved_results_load_as_they_were_and_damaged_ones_are_refused(tmp_path):
    path = tmp_path / "results.json"
    results().save(path)
    assert Results.load(path) == results()
    path.write_text(path.read_text().replace("medians_ms", "times"))
    with pytest.raises(ComparisonError, match=r"results\.json"):
        Results.load(path)


def test_saving_follows_a_link_and_keeps_the_mode(tmp_path):
    link, file = tmp_path / "link.json", tmp_path / "file.json"
    file.touch(mode=0o600)
    link.symlink_to(file)
    results().save(link)
    assert link.is_symlink() and Results.load(file) == results()
    assert file.stat().st_mode & 0o777 == 0o600
