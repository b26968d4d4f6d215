//! A seeded order of any number of things, in no memory.
//!
//! It is written here, not taken from a library, because a resumed run depends on it: the order
//! must be the same in every version.

/// Where item `index` of `count` goes under `key`. A permutation of `0..count`.
///
/// A Feistel network permutes the smallest even power of two that holds `count`. Applying it again
/// until the result is in range keeps it a permutation, and takes under four tries on average.
pub fn permute(index: u64, count: u64, key: u64) -> u64 {
    let half = (u64::BITS - (count - 1).leading_zeros()).div_ceil(2).max(1);
    let mask = (1 << half) - 1;
    let mut value = index;
    loop {
        let (mut left, mut right) = (value >> half, value & mask);
        for round in 0..8 {
            (left, right) = (right, left ^ mix(mix(key, round), right) & mask);
        }
        value = left << half | right;
        if value < count {
            return value;
        }
    }
}

/// Hashes two numbers into one.
pub fn mix(key: u64, value: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&value.to_le_bytes(), key)
}
