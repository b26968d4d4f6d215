use anetrain_text::Tokenizer;
use serde_json::{Value, json};

pub const STORIES: &str = include_str!("../../../../samples/stories.txt");
pub const ODD_TEXT: &str = "  the   the\n\n\tthé 猫 🙂 <s> in</s>and      \u{2028}end ";
pub const START: u32 = 256;
pub const END: u32 = 257;

/// The text pieces of [`llama2c_file`], from id 259 on, best first.
pub const PIECES: [&str; 20] = [
    "he", " t", " the", "th", "an", " a", "nd", "and", " and", "in", "e ", "t", "h", "e", "a", "n",
    "d", "i", "é", " ",
];

/// Runs of spaces follow [`PIECES`], and tie with each other as they do in Llama 2's file.
pub fn llama2c_file() -> Vec<u8> {
    let markers = ["<unk>", "\n<s>\n", "\n</s>\n"].map(String::from).into_iter();
    let fixed = markers.chain((0..256).map(|byte| format!("<0x{byte:02X}>"))).map(|p| (p, 0.0));
    let scored = (0..).zip(PIECES).map(|(rank, piece)| (piece.into(), -rank as f32));
    let spaces = (2..=4).map(|count| (" ".repeat(count), -1e9));
    let mut file = 6_u32.to_le_bytes().to_vec();
    for (piece, score) in fixed.chain(scored).chain(spaces) {
        file.extend(f32::to_le_bytes(score));
        file.extend((piece.len() as u32).to_le_bytes());
        file.extend(piece.bytes());
    }
    file
}

pub fn llama2c() -> Tokenizer {
    Tokenizer::from_llama2c(llama2c_file()).unwrap()
}

/// Bytes, the markers `<|start|>` and `<|end|>`, and a few merges within GPT-2's words.
pub fn byte_level_json() -> Value {
    let mut json: Value = serde_json::from_str(Tokenizer::bytes().json()).unwrap();
    let marker = |id: u32, content: &str| {
        json!({ "id": id, "content": content, "special": true, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false })
    };
    json["added_tokens"] = json!([marker(START, "<|start|>"), marker(END, "<|end|>")]);
    json["pre_tokenizer"]["use_regex"] = true.into();
    json["model"]["merges"] = json!(["h e", "Ġ t", "Ġt he", "Ċ Ċ"]);
    for (id, piece) in (START..).zip(["<|start|>", "<|end|>", "he", "Ġt", "Ġthe", "ĊĊ"]) {
        json["model"]["vocab"][piece] = id.into();
    }
    json
}

/// Opens a folder that holds these files.
pub fn open(files: &[(&str, &str)]) -> anetrain_text::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    Tokenizer::open(folder.path())
}

pub fn byte_level() -> Tokenizer {
    open(&[("tokenizer.json", &byte_level_json().to_string())]).unwrap()
}

/// The tokenizer as the `tokenizers` crate runs its JSON. The space keeps it from being recognised.
pub fn through_json(tokenizer: &Tokenizer) -> Tokenizer {
    open(&[("tokenizer.json", &format!("{} ", tokenizer.json()))]).unwrap()
}
