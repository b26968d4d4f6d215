use std::path::PathBuf;
use std::sync::LazyLock;

use anetrain_data::{DataOptions, Dataset, HoldOut, ReadOptions, Result, Rows, SplitOptions};
use anetrain_ir::Batch;
use anetrain_text::Tokenizer;
use serde_json::{Value, json};

pub const VOCABULARY: usize = 151_936;
pub const START: u32 = 65_535;
pub const END: u32 = 151_645;
/// The id of "he".
pub const HE: u32 = 65_536;

/// A temporary folder.
pub struct Folder(pub tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, tokenizer: &Tokenizer) -> Result<Dataset> {
        Dataset::open(self.0.path(), None, &options(tokenizer))
    }
}

pub fn options(tokenizer: &Tokenizer) -> ReadOptions<'_> {
    static DEFAULT: LazyLock<DataOptions> = LazyLock::new(DataOptions::default);
    ReadOptions {
        tokenizer: Some(tokenizer),
        vocabulary: VOCABULARY,
        may_grow: false,
        tuned_joined: false,
        text_field: None,
        train_on_prompts: false,
        feedback: Default::default(),
        data: &DEFAULT,
        fetch: None,
    }
}

/// The options that name the fields of questions and answers.
pub fn named(prompt: &str, completion: &str) -> DataOptions {
    let mut data = DataOptions::default();
    (data.prompt_field, data.completion_field) = (Some(prompt.into()), Some(completion.into()));
    data
}

/// The text of each example, with the tokens that train in brackets.
pub fn shown(data: &Dataset, tokenizer: &Tokenizer) -> Vec<String> {
    let tokenizer = data.chat_tokenizer.as_ref().unwrap_or(tokenizer);
    let show = |(ids, trained): (Vec<u32>, Vec<bool>)| {
        let marked: Vec<_> = ids.into_iter().zip(trained).collect();
        let stretch = |run: &[(u32, bool)]| {
            let text = tokenizer.decode(&run.iter().map(|&(id, _)| id).collect::<Vec<_>>());
            if run[0].1 { format!("⟦{text}⟧") } else { text }
        };
        marked.chunk_by(|a, b| a.1 == b.1).map(stretch).collect()
    };
    examples(data).into_iter().map(show).collect()
}

/// Reads one file.
pub fn read(name: &str, contents: impl AsRef<[u8]>, tokenizer: &Tokenizer) -> Result<Dataset> {
    Dataset::open(&Folder::new().write(name, contents), None, &options(tokenizer))
}

pub fn bare(ids: impl IntoIterator<Item = u16>) -> Vec<u8> {
    ids.into_iter().flat_map(u16::to_le_bytes).collect()
}

/// A stream of the ids 0 to `count - 1`.
pub fn counting(count: u16) -> Dataset {
    read("ids.bin", bare(0..count), &Tokenizer::bytes()).unwrap()
}

/// Bytes, [`HE`], and the markers `<s>`, which it adds, and `</s>`, which is also its padding.
pub fn with_markers() -> Tokenizer {
    let mut json: Value = serde_json::from_str(Tokenizer::bytes().json()).unwrap();
    for (piece, id) in [("<s>", START), ("</s>", END), ("he", HE)] {
        json["model"]["vocab"][piece] = id.into();
    }
    json["model"]["merges"] = json!(["h e"]);
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    json["post_processor"] = json!({
        "type": "TemplateProcessing", "pair": [text],
        "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, text],
        "special_tokens": { "<s>": { "id": "<s>", "ids": [START], "tokens": ["<s>"] } },
    });
    let template = "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}\
        {{ 'a:' if add_generation_prompt }}";
    let config = json!({
        "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "chat_template": template,
    });
    let folder = Folder::new();
    folder.write("tokenizer_config.json", config.to_string());
    Tokenizer::open(&folder.write("tokenizer.json", json.to_string())).unwrap()
}

/// The ids and marks of each example of each split.
pub fn examples(data: &Dataset) -> Vec<(Vec<u32>, Vec<bool>)> {
    let mut all = Vec::new();
    for corpus in data.corpora() {
        let read = |at: std::ops::Range<u64>| (corpus.ids(at.clone()), corpus.trained(at));
        all.extend(corpus.examples().map(read).map(|(ids, marks)| (ids.unwrap(), marks.unwrap())));
    }
    all
}

/// Nothing held out, and nothing shuffled.
pub fn in_order(seq: usize) -> SplitOptions {
    SplitOptions { seq, share: Some(0.0), hold_out: HoldOut::Random, seed: 0, shuffle: false }
}

/// The rows of one epoch, each as a batch.
pub fn epoch(rows: &Rows, number: u64) -> Vec<Batch> {
    let count = rows.len() as u64;
    (0..count).map(|row| rows.micro_batch(number * count + row, 1, 0, 1).unwrap()).collect()
}

pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}
