//! Any text is refused, or prints and parses back to itself. No chip's check panics on it.

#![no_main]

use anetrain_chip::Chip;
use anetrain_mil::{check, parse};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let found = match parse(text) {
        Ok(program) => {
            assert_eq!(parse(&program.to_string()).expect("our own text"), program);
            [Chip::M1, Chip::NEWEST].into_iter().flat_map(|chip| check(&program, chip)).collect()
        }
        Err(error) => vec![error],
    };
    assert!(found.iter().all(|one| text.get(one.span.range()).is_some()));
});
