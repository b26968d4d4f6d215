//! Amounts of memory, as the trainer's messages and the views both spell them.

/// Such as `612 MiB` or `9.4 GiB`.
pub fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..10.0 => format!("{mebibytes:.1} MiB"),
        mebibytes @ ..1024.0 => format!("{mebibytes:.0} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes / 1024.0),
    }
}
