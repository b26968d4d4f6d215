//! Any weight file gives a tensor of the size asked for, or an error.

#![no_main]

use anetrain_mil::{DType, Type, blob};
use strum::VariantArray;

libfuzzer_sys::fuzz_target!(|input: (u8, u16, u64, &[u8])| {
    let (dtype, elements, offset, file) = input;
    let ty =
        Type::new(DType::VARIANTS[usize::from(dtype) % DType::VARIANTS.len()], [elements.into()]);
    for offset in [0, 64, offset] {
        if let Ok(numbers) = blob::read_numbers(file, offset, &ty) {
            assert_eq!(numbers.len(), ty.elements());
        }
    }
});
