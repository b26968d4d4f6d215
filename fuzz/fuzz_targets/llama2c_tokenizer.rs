//! Any llama2.c tokenizer encodes text to ids that it has, or is refused.

#![no_main]

use anetrain_text::Tokenizer;

/// The header and the 259 pieces that every such file starts with.
fn fixed_part() -> Vec<u8> {
    let markers = ["<unk>", "<s>", "</s>"].map(String::from).into_iter();
    let mut file = vec![0; 4];
    for piece in markers.chain((0..256).map(|byte| format!("<0x{byte:02X}>"))) {
        file.extend([0, 0, 0, 0, piece.len() as u8, 0, 0, 0]);
        file.extend(piece.bytes());
    }
    file
}

libfuzzer_sys::fuzz_target!(|input: (&str, &[u8])| {
    let (text, contents) = input;
    for file in [contents.to_vec(), [&fixed_part(), contents].concat()] {
        if let Ok(tokenizer) = Tokenizer::from_llama2c(file) {
            let ids = tokenizer.encode(text).unwrap();
            assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
            tokenizer.decode(&ids);
        }
    }
});
