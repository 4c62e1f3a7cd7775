//! A trace gives the clean file's requests however it was saved, or an error with line and cause.

use heedful_benches::trace::{Request, Trace};

const AZURE: &str = "TIMESTAMP,ContextTokens,GeneratedTokens\n\
                     2024-01-01 09:00:00.1,4100,12\n\
                     2024-01-01 09:00:00.7,35,0\n";

fn read_whole(content: impl AsRef<[u8]>) -> Result<Trace, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let name = format!("{}: ", file.path().display());
    Trace::read(&file).map_err(|error| error.to_string().strip_prefix(&name).unwrap().into())
}

/// The requests, without their times.
fn read(content: impl AsRef<[u8]>) -> Result<Vec<Request>, String> {
    let lengths = |request: &Request| Request::new(request.prompt_tokens, request.output_tokens);
    Ok(read_whole(content)?.requests.iter().map(lengths).collect())
}

#[track_caller]
fn assert_clean(content: impl AsRef<[u8]>) {
    let text = String::from_utf8_lossy(content.as_ref()).into_owned();
    assert_eq!(read(content), Ok(vec![Request::new(4100, 12), Request::new(35, 0)]), "{text}");
}

#[track_caller]
fn assert_refused(content: &str, start: &str) {
    let message = read(content).expect_err(content);
    assert!(message.starts_with(start), "{message:?} does not start with {start:?}");
}

#[test]
fn the_public_formats_read_alike_and_failed_requests_are_kept() {
    assert_clean(AZURE);
    assert_clean(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
         5,ChatGPT,4100,12,4112,Conversation log\n9,GPT-4,35,0,35,API log\n",
    );
    let mooncake = [
        r#"{"timestamp": 0, "input_length": 4100, "output_length": 12, "hash_ids": [0, 1]}"#,
        r#"{"timestamp": 3, "input_length": 35, "output_length": 0, "hash_ids": [0]}"#,
    ];
    assert_clean(mooncake.join("\n"));
    assert_clean(format!("\u{feff}\r\n{}\r\n\r\n", mooncake.join("\r\n\r\n")));
    assert_clean(format!("[\n  {}\n]\n", mooncake.join(",\n  ")));
}

#[test]
fn lengths_go_by_their_usual_names_in_any_order() {
    for (prompt, output) in [
        ("prompt_tokens", "completion_tokens"),
        ("prompt_len", "output_len"),
        ("num_prefill_tokens", "num_decode_tokens"),
        ("Input length (tokens)", "Output length (tokens)"),
        ("ISL", "OSL"),
        ("input", "output"),
    ] {
        assert_clean(format!("request_count,{output},{prompt}\n1,12,4100\n1,0,35\n"));
    }
    assert_clean("prompt,prompt_tokens,output_tokens\n\"Hi,\nall\",4100,12\nBye,35,0\n");
}

#[test]
fn a_spreadsheets_forms_give_the_clean_result() {
    for delimiter in [",", ";", "\t", "|", " , "] {
        let table = AZURE.replace(',', delimiter);
        assert_clean(format!("\u{feff}{}", table.replace('\n', "\r\n")));
        assert_clean(table.replace('\n', "\r").to_uppercase());
        assert_clean(table.replace('\n', &format!("{delimiter}\n\n{delimiter}{delimiter}\n")));
        assert_clean(format!("sep={delimiter}\nPrompt lengths, \"May; 2024\n\n{table}"));
    }
    assert_clean(Vec::from_iter(
        format!("\u{feff}{AZURE}").encode_utf16().flat_map(u16::to_be_bytes),
    ));
    assert_clean([b"Tr\xe4ce\n", AZURE.as_bytes()].concat());
    assert_clean("input,output\n4100,12\n\u{feff}input,output\n35,0");
}

#[test]
fn a_count_may_be_spelt_in_any_way_that_has_one_meaning() {
    for count in ["4100.0", "\"4,100\"", "\"4,100.00\"", "4 100", "4'100", "4.1E+03", "\"4100\""] {
        assert_clean(AZURE.replace("4100", count));
    }
    for count in ["4100,0", "4.100,00", "4\u{202f}100", "4,1E+03"] {
        assert_clean(AZURE.replace(',', ";").replace("4100", count));
    }
}

#[test]
fn a_count_with_two_meanings_is_refused() {
    for (delimiter, count) in [(";", "4.100"), (";", "4,100"), ("\t", "4,100"), (",", "35.000")] {
        let start = format!("line 2: ContextTokens is \"{count}\", which could be thousands");
        assert_refused(&AZURE.replace(',', delimiter).replace("4100", count), &start);
    }
}

#[test]
fn a_bad_count_is_refused_on_its_own_line() {
    for count in ["", "-3", "3.5", "NaN", "inf", "n/a", "16777217", "99999999999999999999999"] {
        let table = format!("Title\r\n\r\n{AZURE}\r\n\r\nlater,{count},1\r\n");
        assert_refused(&table, &format!("line 8: ContextTokens is \"{count}\", but must be"));
    }
    assert_refused("input,output\n16777216,1", "line 2: input + output is 16777217");
}

#[test]
fn no_row_is_dropped_or_invented_in_silence() {
    let row = |row| format!("{AZURE}{row}\n");
    assert_refused(&row("later,4,100,12"), "line 4: the header has 3 cells, but this row has 4");
    assert_refused(&row("later,4100"), "line 4: the header has 3 cells, but this row has 2");
    assert_refused(&row("Total,4135,12"), "line 4: \"Total\" marks a summary");
    assert_refused(&format!("earlier,7,7\n{AZURE}"), "line 1: this looks like a request");
    assert_refused("input,output,note\n1,2,\"oops\n3,4,x\n", "line 2: a quote opens here");
}

#[test]
fn a_header_that_is_missing_or_ambiguous_is_explained() {
    assert_refused("4100,12\n35,0\n", "line 1: no prompt length is named in \"4100, 12\"");
    assert_refused("Title\ninput;cost\n1;2\n", "line 2: no output length is named");
    assert_refused("input_len,prompt_len,output_len\n", "line 1: both \"input_len\" and");
    for empty in ["", " \n", "input,output\n", "[]"] {
        assert_refused(empty, "the trace has no requests");
    }
    assert_refused("PK\u{3}\u{4}\0\0", "line 1 holds a zero byte");
}

#[test]
fn a_bad_json_request_is_refused_on_its_own_line() {
    let after_one = |line| format!("{{\"input\": 1, \"output\": 2}}\n\n{line}\n");
    assert_refused(&after_one(r#"{"input": 1, "outp"#), "line 3: this is not a JSON object");
    assert_refused(&format!("# May\n{}", after_one("")), "line 1: this is not a JSON object");
    assert_refused(&after_one("17"), "line 3: this is not a JSON object");
    assert_refused(&after_one(r#"{"input": 1}"#), "line 3: no output length");
    assert_refused(&after_one(r#"{"input": null, "output": 2}"#), "line 3: input is \"null\"");
    assert_refused(&format!("[{}", after_one("")), "line 1: the list ends with no ]");
}

#[test]
fn a_row_of_totals_is_refused_with_any_label_or_none() {
    let (header, rows) = AZURE.split_once('\n').unwrap();
    let sums = "this row's lengths are the sums of the";
    for label in ["", "Gesamt", "Итого", "合計"] {
        assert_refused(
            &format!("{AZURE}{label},4135,12\n"),
            &format!("line 4: {sums} 2 rows above"),
        );
        let on_top = format!("{header}\n{label},4135,12\n{rows}");
        assert_refused(&on_top, &format!("line 2: {sums} 2 rows below"));
    }
    let as_long_as_an_id = "id,isl,osl\nreq-1,100,10\nreq-2,200,20\nSumme,300,30";
    assert_refused(as_long_as_an_id, &format!("line 4: {sums} 2 rows above"));
    let beyond_any_request = "input,output\n9000000,1\n9000000,2\n7,3\n18000007,6";
    assert_refused(beyond_any_request, &format!("line 5: {sums} 3 rows above"));
}

#[test]
fn an_object_of_totals_is_refused() {
    let request =
        |time, isl, osl| format!(r#"{{"timestamp": {time}, "isl": {isl}, "osl": {osl}}}"#);
    let two = format!("{}\n{}\n", request("0", 100, 10), request("5", 200, 20));
    let sums = "this row's lengths are the sums of the";
    for totals in [request(r#""Gesamt""#, 300, 30), r#"{"osl": 30, "isl": 300}"#.into()] {
        assert_refused(&format!("{two}{totals}"), &format!("line 3: {sums} 2 rows above"));
    }
    let on_top = format!("{}\n{two}", request("null", 300, 30));
    assert_refused(&on_top, &format!("line 1: {sums} 2 rows below"));
    assert_eq!(read(&(two + &request("9", 300, 30))).map(|requests| requests.len()), Ok(3));
}

#[test]
fn a_row_of_averages_is_refused_but_an_average_request_is_kept() {
    let table = |last: &str| format!("id,isl,osl\n1,100,10\n2,301,31\n{last}");
    for last in ["Mittelwert,200,20", "平均,201,21", ",200.5,20.5"] {
        assert_refused(&table(last), "line 4: this row's lengths are the averages of the 2 rows");
    }
    let all_alike = "id,isl,osl\n1,100,10\n2,100,10\nlast,100,10";
    for kept in [&table("3,200,20"), &table("last,7,7"), all_alike] {
        assert_eq!(read(kept).map(|requests| requests.len()), Ok(3), "{kept}");
    }
}

#[test]
fn a_request_that_happens_to_be_the_sum_of_two_others_is_kept() {
    let with_a_time = format!("{AZURE}2024-01-01 09:00:01.2,4135,12\n");
    for table in [
        &with_a_time,
        "input,output\n100,10\n200,20\n300,30",
        "id,isl,osl\na,1,1\nb,1,1\nc,2,2",
        "isl,osl,ttft\n1,1,0.25\n1,1,0.31\n2,2,NaN",
    ] {
        assert_eq!(read(table).map(|requests| requests.len()), Ok(3), "{table}");
    }
}

#[test]
fn a_benchmarks_summary_is_refused_but_its_lists_of_lengths_are_read() {
    let totals = r#""num_prompts": 2, "total_input_tokens": 4135, "total_output_tokens": 12"#;
    let cause = "total_input_tokens and total_output_tokens are totals";
    assert_refused(&format!("{{{totals}}}\n{{{totals}}}"), &format!("line 1: {cause}"));
    assert_refused("total_input_tokens,total_output_tokens\n4135,12", &format!("line 2: {cause}"));
    assert_clean("total_input_tokens,total_output_tokens\n4100,12\n35,0");

    assert_clean(format!(r#"{{{totals}, "input_lens": [4100, 35], "output_lens": [12, 0]}}"#));
    assert_clean(r#"{"prompt_tokens": [4100, 35], "completion_tokens": [12, 0]}"#);
    assert_clean(r#"{"input_lens": ["4100", "35"], "output_lens": [12.0, 0.0]}"#);
    let one = r#"{"input_len": 2, "output_len": 2, "input": [7, 8], "output": [9, 9]}"#;
    assert_eq!(read(one), Ok(vec![Request::new(2, 2)]));
    let uneven = r#"{"input_lens": [1, 2], "output_lens": [3]}"#;
    assert_refused(uneven, "line 1: input_lens has 2 entries, but output_lens has 1");
    assert_refused(&uneven.replace('3', "3, -4"), "line 1: output_lens[1] is \"-4\"");
    let token_ids = "{\"prompt_tokens\": [7, 8], \"output_tokens\": [9, 9]}\n".repeat(2);
    assert_refused(&token_ids, "line 1: prompt_tokens is \"[7, 8]\"");
}

#[test]
fn lengths_may_be_nested_or_dotted_and_stand_beside_pythons_nan() {
    assert_clean("gen_ai.usage.input_tokens,gen_ai.usage.output_tokens\n4100,12\n35,0\n");
    assert_clean(
        r#"{"prompt": "Hi", "ttft": NaN, "id": 98765432109876543210, "usage": {"prompt_tokens": 4100, "completion_tokens": 12,
            "total_tokens": 4112, "prompt_tokens_details": {"cached_tokens": 64}}}
           {"input_len": 35, "output_len": 0, "limits": {"output_len": 99}, "rate": -Infinity}"#,
    );
    assert_refused(r#"{"input": NaN, "output": 1}"#, "line 1: input is \"NaN\"");
}

#[test]
fn the_ids_of_a_prompts_blocks_are_kept_from_json_and_from_a_table() {
    for content in [
        "{\"input\": 600, \"output\": 1, \"hash_ids\": [4, 5]}\n{\"input\": 9, \"output\": 1}",
        r#"{"input": 600, "output": 1, "hash_ids": [4.0, "5"]} {"input": 9, "output": 1}"#,
        "input,output,hash_ids\n600,1,\"[4, 5]\"\n9,1,",
    ] {
        let ids = read_whole(content).unwrap().requests.into_iter().map(|it| it.block_ids);
        assert_eq!(Vec::from_iter(ids), [vec![4, 5], vec![]]);
    }
    assert_refused("input,output,hash_ids\n1,1,x", "line 2: hash_ids is \"x\", but must be a list");
}

#[test]
fn tokens_that_a_service_counts_apart_are_added_once() {
    let second =
        r#"{"usage": {"input_tokens": 35, "cache_read_input_tokens": null, "output_tokens": 0}}"#;
    for first in [
        // Anthropic, with a prompt that is mostly cached and one that is not.
        r#""usage": {"input_tokens": 60, "cache_creation_input_tokens": 40, "output_tokens": 12,
            "cache_read_input_tokens": 4000, "cache_creation": {"ephemeral_5m_input_tokens": 40}}"#,
        r#""usage": {"input_tokens": 4000, "cache_read_input_tokens": 100, "output_tokens": 12}"#,
        // Bedrock, which gives each count under two names.
        r#""usage": {"inputTokens": 3000, "outputTokens": 12, "cacheReadInputTokens": 1000,
            "cacheReadInputTokenCount": 1000, "cacheWriteInputTokens": 100, "totalTokens": 4112}"#,
        r#""input": {"inputTokenCount": 4000, "cacheWriteInputTokenCount": 100},
           "output": {"outputTokenCount": 12}"#,
        // Gemini's prompt includes what is cached, but not the results of tools.
        r#""usageMetadata": {"promptTokenCount": 4000, "cachedContentTokenCount": 3000,
            "toolUsePromptTokenCount": 100, "candidatesTokenCount": 5, "thoughtsTokenCount": 7}"#,
        // These include their cache counts already.
        r#""usage": {"prompt_tokens": 4100, "completion_tokens": 12, "cache_read_input_tokens": 9}"#,
        r#""gen_ai.usage.input_tokens": 4100, "gen_ai.usage.cache_read.input_tokens": 4000,
           "gen_ai.usage.output_tokens": 12"#,
        r#""input_tokens": 4100, "input_token_details": {"cache_read": 9}, "output_tokens": 12"#,
        // Other logs are judged by their totals.
        r#""inputTokens": 4000, "cacheReadTokens": 100, "outputTokens": 12, "totalTokens": 4112"#,
        r#""inputTokens": 4100, "cacheReadTokens": 100, "outputTokens": 12, "totalTokens": 4112"#,
    ] {
        assert_clean(format!("{{{first}}}\n{second}"));
    }
    assert_clean("input_tokens,cache_read_input_tokens,output_tokens\n100,4000,12\n35,,0");
    assert_clean(
        r#"{"input_tokens": [100, 35], "cache_read_input_tokens": [4000, 0], "output_tokens": [12, 0]}"#,
    );
    let unsure = "input_tokens,cache_read_tokens,output_tokens\n4000,100,12";
    assert_refused(unsure, "line 2: input_tokens may or may not include cache_read_tokens");
}

fn with_times(name: &str, times: [&str; 2]) -> Trace {
    read_whole(format!("{name};isl;osl\n{};1;1\n{};2;2", times[0], times[1])).unwrap()
}

#[test]
fn arrival_times_are_read_in_any_form_that_has_one_meaning() {
    for (name, times) in [
        ("TIMESTAMP", ["2024-01-31 23:59:59.5000000", "2024-02-01 00:00:01"]),
        ("created_at", ["2024-01-31T23:59:59.5Z", "2024-02-01T01:00:01+01:00"]),
        ("Time", ["31.01.2024 23:59:59,5", "01.02.2024 00:00:01"]),
        ("timestamp", ["1/2/2024 9:00:00.5 AM", "1/2/2024 9:00:02 AM"]),
        ("timestamp", ["Jan 31, 2024 09:00:00.5", "Jan 31, 2024 09:00:02"]),
        ("timestamp", ["09:00:00.5", "09:00:02"]),
        ("arrived_at", ["5", "6,5"]),
        ("Arrival time (ms)", ["0", "1500"]),
        ("created", ["1700000000000", "1700000001500"]),
    ] {
        let trace = with_times(name, times);
        assert_eq!(trace.requests[1].arrival.as_millis(), 1500, "{times:?}: {trace:?}");
    }
    let mooncake = |ms, length| {
        format!(r#"{{"timestamp": {ms}, "input_length": {length}, "output_length": 1}}"#)
    };
    let late_first = read_whole(mooncake(2000, 7) + &mooncake(500, 9)).unwrap().requests;
    assert_eq!((late_first[1].prompt_tokens, late_first[1].arrival.as_millis()), (7, 1500));
}

#[test]
fn times_that_cannot_be_known_are_left_out_with_the_cause() {
    for (name, times, cause) in [
        ("timestamp", ["1/2/2024 09:00:00", "1/3/2024 09:00:00"], "day and month"),
        ("timestamp", ["15:46.7", "15:50.9"], "no time to the second"),
        ("timestamp", ["45246.7609", "45246.7610"], "a spreadsheet's days"),
        ("timestamp", ["3", ""], "no number"),
        ("time", ["0.8", "0.3"], "a duration"),
    ] {
        let trace = with_times(name, times);
        assert_eq!(trace.requests, [Request::new(1, 1), Request::new(2, 2)]);
        assert!(trace.unread_times.is_some_and(|why| why.contains(cause)), "{times:?}");
    }
}
