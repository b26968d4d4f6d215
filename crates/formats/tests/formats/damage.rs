//! Seeded mutations of each binary format. `fuzz/` goes further with the same claim.

use std::fs;

use anetrain_formats::export;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::fixture::{Fixture, WEIGHTS, maderix, values};

#[test]
fn a_damaged_file_is_read_or_refused_and_never_panics() {
    let fixture = Fixture::new(true);
    export::llama2c(&fixture.open("base").unwrap(), &fixture.path("llama2c.bin")).unwrap();
    fs::write(fixture.path("maderix.bin"), maderix(4)).unwrap();
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let files = [
        ("base", WEIGHTS, 2000),
        ("llama2c.bin", "llama2c.bin", 28),
        ("maderix.bin", "maderix.bin", 96),
    ];
    for (model, file, header) in files {
        let (whole, mut refused) = (fs::read(fixture.path(file)).unwrap(), 0);
        for _ in 0..200 {
            let (mut bytes, at) = (whole.clone(), random.random_range(0..header));
            match random.random_range(0..4) {
                0 => bytes[at] = random.random(),
                1 => bytes[at] = b'9',
                2 => bytes
                    .truncate(random.random_range(0..whole.len()) >> random.random_range(0..10)),
                _ => {
                    let extreme = [0, -1, i32::MIN, i32::MAX][random.random_range(0..4)];
                    bytes[at & !3..][..4].copy_from_slice(&extreme.to_le_bytes());
                }
            }
            fs::write(fixture.path(file), bytes).unwrap();
            refused += usize::from(fixture.open(model).and_then(|model| values(&model)).is_err());
        }
        assert!(refused > 60, "only {refused} damaged copies of {file} were refused");
    }
}
