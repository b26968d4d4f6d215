//! Any bytes, as a llama2.c model or a maderix/ANE checkpoint, are read in full or refused.

#![no_main]

use anetrain_formats::StoredModel;

const MAGICS: [&[u8]; 3] = [b"", b"24ka\x01\0\0\0", b"TZLB\x04\0\0\0"];

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (format, rest) = input;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [MAGICS[usize::from(format) % MAGICS.len()], rest].concat()).unwrap();
    if let Ok(model) = StoredModel::open(file.path(), 0, &|id| Err(id.into())) {
        let program = model.program().unwrap();
        let weights = model.weights(&program);
        let held: usize =
            program.params.iter().flat_map(|p| weights.named(&p.name)).flatten().count();
        assert!(4 * held <= rest.len());
    }
});
