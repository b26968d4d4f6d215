use anetrain_text::{Detokenizer, PieceKind, Style, Tokenizer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::fixtures::*;

fn all() -> [Tokenizer; 4] {
    [Tokenizer::bytes(), llama2c(), through_json(&llama2c()), byte_level()]
}

#[test]
fn llama2c_merges_by_score_and_falls_back_to_bytes() {
    let id = |piece| 259 + PIECES.iter().position(|known| *known == piece).unwrap() as u32;
    let expected = [1, id(" the"), id(" and"), id("é"), u32::from(b'!') + 3];
    assert_eq!(llama2c().encode("the andé!").unwrap(), expected);
    assert_eq!(llama2c().encode("").unwrap(), [1]);
}

#[test]
fn the_json_forms_give_the_same_ids_and_text() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let alphabet = ["t", "h", "e", "a", "n", "d", " ", " ", " ", "\n", "é", "猫", "<s>", "</s>"];
    for tokenizer in [Tokenizer::bytes(), llama2c()] {
        let other = through_json(&tokenizer);
        assert_eq!(other.fingerprint(), tokenizer.fingerprint());
        for _ in 0..300 {
            let text: String = (0..20).map(|_| alphabet[random.random_range(0..14)]).collect();
            let ids = tokenizer.encode(&text).unwrap();
            assert_eq!(other.encode(&text).unwrap(), ids, "{text:?}");
            assert_eq!(other.decode(&ids), tokenizer.decode(&ids), "{text:?}");
        }
    }
}

#[test]
fn a_saved_tokenizer_comes_back_the_same() {
    for tokenizer in all() {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in tokenizer.files() {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        let back = Tokenizer::open(folder.path()).unwrap();
        assert_eq!(back.encode(ODD_TEXT).unwrap(), tokenizer.encode(ODD_TEXT).unwrap());
        assert_eq!(back.stop_tokens(), tokenizer.stop_tokens());
        assert_eq!(back.llama2c_file(), tokenizer.llama2c_file());
        assert_eq!(back.fingerprint(), tokenizer.fingerprint());
    }
}

#[test]
fn streamed_text_never_splits_a_character() {
    let text = " thé 猫 🙂\n the end";
    for tokenizer in all() {
        let mut detokenizer = Detokenizer::new(&tokenizer);
        let ids = tokenizer.encode_bare(text).unwrap();
        assert_eq!(ids.iter().map(|&id| detokenizer.push(id)).collect::<String>(), text);
    }
    assert_eq!(Tokenizer::bytes().decode(&[0xFF, 0x41, 999, 0xE7, 0x8C]), "\u{FFFD}A\u{FFFD}");
}

#[test]
fn a_text_cut_in_two_has_the_ids_of_the_whole() {
    let text = [&STORIES[..1500], &ODD_TEXT.repeat(12), &"猫猫猫。".repeat(60)].concat();
    for tokenizer in all() {
        let whole = tokenizer.encode(&text).unwrap();
        for end in (700..text.len()).step_by(97) {
            let cut = tokenizer.find_cut(&text[..text.floor_char_boundary(end)]).unwrap().unwrap();
            let mut ids = tokenizer.encode(&text[..cut.at]).unwrap();
            ids.extend(tokenizer.encode_after(&cut, &text[cut.at..]).unwrap());
            assert_eq!(ids, whole, "{tokenizer:?} cut at {}", cut.at);
        }
    }
}

#[test]
fn truncation_padding_and_dropout_in_the_file_change_nothing() {
    let mut json = byte_level_json();
    json["truncation"] = json!({ "max_length": 8, "strategy": "LongestFirst", "stride": 0 });
    json["padding"] = json!({ "strategy": { "Fixed": 999 }, "direction": "Right", "pad_id": END,
                              "pad_type_id": 0, "pad_token": "<|end|>" });
    json["model"]["dropout"] = 0.9.into();
    let tokenizer = open(&[("tokenizer.json", &json.to_string())]).unwrap();
    let text = &STORIES[..400];
    assert_eq!(tokenizer.encode(text).unwrap(), byte_level().encode(text).unwrap());
}

#[test]
fn special_tokens_come_from_the_files_beside_it_however_they_were_saved() {
    let config =
        "\u{FEFF}{\r\n\"bos_token\": {\"content\": \"<|start|>\"}, \"eos_token\": \"<|end|>\"}";
    let tokenizer = open(&[
        ("tokenizer.json", &format!("\u{FEFF}{}", byte_level_json())),
        ("tokenizer_config.json", config),
        ("generation_config.json", r#"{"eos_token_id": [10, 99999]}"#),
    ])
    .unwrap();
    assert_eq!((tokenizer.start(), tokenizer.end()), (Some(START), Some(END)));
    assert_eq!(tokenizer.stop_tokens(), [10, END]);
    assert!(!tokenizer.adds_start());
}

#[test]
fn a_broken_file_is_named() {
    let error = |files| open(files).unwrap_err().to_string();
    assert!(error(&[]).contains("has no tokenizer.json"));
    assert!(error(&[("tokenizer.json", "{")]).contains("not a valid tokenizer.json"));
    assert!(error(&[("tokenizer.bin", "version 1 of nothing")]).contains("tokenizer.bin"));
}

#[test]
fn a_llama2c_tokenizer_is_found_beside_a_model_of_its_size() {
    let folder = tempfile::tempdir().unwrap();
    let (model, file) = (folder.path().join("model.bin"), folder.path().join("tok.bin"));
    std::fs::write(&model, [7; 5000]).unwrap();
    std::fs::write(&file, llama2c_file()).unwrap();
    assert_eq!(Tokenizer::find_beside(&model, llama2c().len()), Some(file));
    assert_eq!(Tokenizer::find_beside(&model, llama2c().len() + 1), None);
}

#[test]
fn the_vocabulary_gives_each_piece_its_kind() {
    let vocabulary = llama2c().vocabulary().unwrap();
    assert_eq!(vocabulary.style, Style::SentencePiece);
    let kinds = [0, 1, 3, 260].map(|id| vocabulary.pieces[id].kind);
    assert_eq!(kinds, [PieceKind::Unknown, PieceKind::Control, PieceKind::Byte, PieceKind::Normal]);
    assert_eq!((&*vocabulary.pieces[260].text, vocabulary.pieces[260].score), ("▁t", -1.0));
    assert_eq!(byte_level().vocabulary().unwrap().merges[2], "Ġt he");
}

#[test]
fn a_mutated_llama2c_file_is_refused_or_usable() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let mut refused = 0;
    for round in 0..600 {
        let mut file = llama2c_file();
        let at = file.len() - random.random_range(1..if round % 2 == 0 { 250 } else { file.len() });
        if round % 5 == 0 {
            file.truncate(at)
        } else {
            file[at] = random.random()
        }
        match Tokenizer::from_llama2c(file) {
            Ok(tokenizer) => {
                let ids = tokenizer.encode(ODD_TEXT).unwrap();
                assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
            }
            Err(_) => refused += 1,
        }
    }
    assert!((1..600).contains(&refused));
}
