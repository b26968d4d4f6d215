//! Files of rows, as people save them.

use std::io::Write;
use std::sync::Arc;

use anetrain_data::{Dataset, ReadOptions};
use anetrain_text::Tokenizer;
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::fixtures::*;

const EXPECTED: [&str; 2] = ["Tree?⟦Oak, or \"elm\";\nash.⟧", "Café?⟦Yes.⟧"];
const LINES: &str = r#"{"prompt": "Tree?", "completion": "Oak, or \"elm\";\nash."}
{"prompt": "Café?", "completion": "Yes."}"#;
const CSV: &str = "prompt,completion\nTree?,\"Oak, or \"\"elm\"\";\nash.\"\nCafé?,Yes.\n";
const ROW_LIMIT: usize = 16 << 20;

fn rows(name: &str, contents: impl AsRef<[u8]>) -> Vec<String> {
    let bytes = Tokenizer::bytes();
    shown(&read(name, contents, &bytes).unwrap(), &bytes)
}

#[track_caller]
fn refused(name: &str, contents: impl AsRef<[u8]>, parts: &[&str]) {
    assert_fails(read(name, contents, &Tokenizer::bytes()), parts);
}

fn gzip(contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(contents.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A file with the columns `prompt` and `completion`. The second is not marked as text.
fn parquet(columns: [&[&str]; 2]) -> Vec<u8> {
    let schema = "message rows { required binary prompt (STRING); required binary completion; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let properties =
        Arc::new(WriterProperties::builder().set_compression(Compression::SNAPPY).build());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for cells in columns {
        let cells: Vec<ByteArray> = cells.iter().map(|&cell| cell.into()).collect();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&cells, None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

fn small_parquet() -> Vec<u8> {
    parquet([&["Tree?", "Café?"], &["Oak, or \"elm\";\nash.", "Yes."]])
}

#[test]
fn every_container_gives_the_same_examples() {
    let array = format!("[\n{}\n]\n", LINES.replace('\n', ",\n"));
    let tabbed = "prompt\tcompletion\nTree?\t\"Oak, or \"\"elm\"\";\nash.\"\nCafé?\tYes.";
    let (first, second) = LINES.split_at(40);
    let files = [
        ("a.jsonl", LINES.into()),
        ("a.jsonl", format!("\u{FEFF}{}\r\n \n", LINES.replace('\n', "\r\n\r\n")).into()),
        ("a.json", LINES.replace("\", \"", "\",\n  \"").into()),
        ("a.json", LINES.replace('}', r#", "score": NaN}"#).into()),
        ("a.JSON", array.clone().into()),
        ("a.json.gz", gzip(array)),
        ("a.jsonl.gz", [gzip(first), gzip(second)].concat()),
        ("a.csv", CSV.into()),
        ("a.csv.gz", gzip(CSV)),
        ("a.tsv", tabbed.into()),
        ("a.parquet", small_parquet()),
    ];
    for (name, contents) in files {
        assert_eq!(rows(name, contents), EXPECTED, "{name}");
    }
    assert_eq!(rows("a.txt.gz", gzip("some text")), rows("a.txt", "some text"));
}

#[test]
fn a_table_is_read_as_spreadsheets_save_it() {
    let semicolons = "prompt;completion\nTree?;\"Oak, or \"\"elm\"\";\nash.\"\nCafé?;Yes.\n";
    let utf16 = "\u{FEFF}".encode_utf16().chain(CSV.encode_utf16()).flat_map(u16::to_le_bytes);
    assert_eq!(rows("a.csv", utf16.collect::<Vec<_>>()), EXPECTED);
    let tables = [
        format!("\u{FEFF}{}", CSV.replace('\n', "\r\n")),
        CSV.replace('\n', "\r"),
        semicolons.into(),
        CSV.replace("t,c", "t, c").replace("?,", "?, "),
        format!("sep=;\n{semicolons}"),
        format!("Tickets, by day\n,\n{CSV},\n\n"),
        CSV.replace("prompt,completion", " Prompt , COMPLETION,,").replace("Yes.", "Yes.,,"),
        CSV.replace("Café?", "prompt,completion\nCafé?"),
        ",prompt,completion\n0,Tree?,\"Oak, or \"\"elm\"\";\nash.\"\n1,Café?,Yes.\n2,Unanswered,\n"
            .into(),
    ];
    for table in tables {
        assert_eq!(rows("a.csv", &table), EXPECTED, "{table}");
    }
    assert_eq!(rows("a.csv", "text\n\"a, b\"\nc; d\n"), ["a⟦, b⟧", "c⟦; d⟧"]);
}

#[test]
fn a_table_that_could_be_misread_is_refused() {
    refused("a.csv", "prompt,completion\na,b\nc,d,e\n", &["line 3", "3 cells"]);
    refused("a.csv", "prompt,completion\na,\"b\nc,d\n", &["line 2", "quote"]);
    refused("a.csv", "prompt,completion\na,\"b\nc,\"d\"\n", &["line 2", "quote"]);
    refused("a.csv", "prompt,completion,prompt\na,b,c\n", &["two columns", "\"prompt\""]);
    refused("a.csv", "a,b;c\n1,2;3\n", &["either", "separate"]);
    refused(
        "a.csv",
        "text,category\na,b\n",
        &["\"text\", \"category\"", "--completion-field category"],
    );
    refused("a.csv", "prompt,completion\na,\nb,\n", &["2 of 2 rows that have no answer"]);
    for line_end in ["\r\n", "\r"] {
        refused(
            "a.csv",
            "prompt,completion\n\na,\"b\nb\"\nc,d,e".replace('\n', line_end),
            &["line 5"],
        );
    }
    refused("a.csv", "question,answer\nWhich mode?,text\n", &["\"question\", \"answer\""]);
    refused("a.csv", "sentence\none\nt;wo\nthree\n", &["--text-field sentence"]);
    refused("a.xlsx", "PK", &["CSV UTF-8"]);

    let (bytes, folder, data) = (Tokenizer::bytes(), Folder::new(), named("text", "kind"));
    let options = ReadOptions { data: &data, ..options(&bytes) };
    let result = Dataset::open(&folder.write("a.csv", "text,category\na,b\n"), None, &options);
    assert_fails(result, &["\"kind\" is missing", "\"category\""]);
}

#[test]
fn broken_json_is_refused_by_line() {
    let cases = [
        (r#"{"text": "cut"#, "ends before"),
        (r#"{"text": "a",}"#, "column 14"),
        (r#"["text"]"#, "starts with '\"'"),
        (r#"[{"text": "a"},"#, "before its array"),
    ];
    for (line, cause) in cases {
        refused("a.jsonl", format!("{{\"text\": \"ok\"}}\n\n{line}"), &["a.jsonl, line 3", cause]);
    }
    refused("a.json", r#"[{"text": "a"}, {"text": {}}]"#, &["line 1, row 2"]);
    refused("a.jsonl.gz", &gzip(LINES)[..30], &["not a whole gzip file"]);
}

#[test]
fn nesting_and_the_size_of_a_decompressed_row_are_limited_as_stated() {
    let nested = |depth: usize| {
        format!(r#"{{"text": "ab", "x": {}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1))
    };
    assert_eq!(rows("a.jsonl", nested(128)), ["a⟦b⟧"]);
    refused("a.jsonl", nested(129), &["more than 128 deep"]);
    refused("a.jsonl", r#"{"a":"#.repeat(100_000), &["more than 128 deep"]);

    let padded =
        |bytes: usize| gzip(format!(r#"{{"text": "ab", "x": "{}"}}"#, "x".repeat(bytes - 23)));
    assert_eq!(rows("a.jsonl.gz", padded(ROW_LIMIT)), ["a⟦b⟧"]);
    refused("a.jsonl.gz", padded(ROW_LIMIT + 1), &["limit of 16 MiB"]);
    let long = "x".repeat(ROW_LIMIT + 1);
    refused("a.csv.gz", gzip(format!("text\n{long}")), &["line 2", "limit of 16 MiB"]);
    refused("a.parquet", parquet([&["a"], &[&long]]), &["completion", "limit of 16 MiB"]);
    refused("a.parquet", parquet([&["a", "b"], &["c", &long]]), &["row 2", "limit of 16 MiB"]);
}

#[test]
fn a_damaged_file_is_read_or_refused_and_never_a_panic() {
    let (bytes, mut random) = (Tokenizer::bytes(), ChaCha8Rng::seed_from_u64(1));
    for (name, whole) in
        [("a.parquet", small_parquet()), ("a.csv", CSV.into()), ("a.json", LINES.into())]
    {
        let mut refusals = 0;
        for _ in 0..200 {
            let mut file = whole.clone();
            file[random.random_range(0..whole.len())] ^= 1 << random.random_range(0..8);
            if let Err(error) = read(name, file, &bytes) {
                assert!(error.to_string().contains(name), "{error}");
                refusals += 1;
            }
        }
        assert!(refusals > 0);
    }
}
